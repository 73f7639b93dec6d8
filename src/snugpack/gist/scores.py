"""Joint goal accuracy and the other scores of written calls."""

from collections.abc import Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from snugpack.gist.case import Case
from snugpack.gist.signature import Malformed, same


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # imports nltk, which takes a second

    return RougeScorer(["rougeL"])


def judge(case: Case, text: str) -> dict[str, Any]:
    """One line of the predictions file. Output that is no call of the function gets nothing right."""
    try:
        arguments, fault = case.signature.read(text), None
    except Malformed as error:
        arguments, fault = None, str(error)
    right = {
        name for name, value in (arguments or {}).items() if any(same(value, form) for form in case.forms.get(name, ()))
    }
    enumerated = [a.name for a in case.signature.arguments.values() if a.values and a.name in case.forms]
    return {
        "uid": case.uid,
        "function": case.signature.name,
        "prediction": text,
        "target": case.answer,
        "arguments": arguments,
        "fault": fault,
        "correct": arguments is not None and arguments.keys() == case.forms.keys() == right,
        "enumerated": {name: name in right for name in enumerated},
        "rouge_l": float(_rouge().score(case.answer, text)["rougeL"].fmeasure),
        "seen": case.seen,
    }


def summarise(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Shares are from 0 to 1, and ``None`` where no sample counts towards them."""
    seen, unseen = ([line["correct"] for line in lines if line["seen"] is flag] for flag in (True, False))
    return {
        "samples": len(lines),
        "joint_goal_accuracy": _mean(line["correct"] for line in lines),
        "joint_goal_accuracy_seen": _mean(seen),
        "joint_goal_accuracy_unseen": _mean(unseen),
        "seen_samples": len(seen),
        "unseen_samples": len(unseen),
        "enumerated_slot_accuracy": _mean(right for line in lines for right in line["enumerated"].values()),
        "parse_failures": sum(line["fault"] is not None for line in lines),
        "rouge_l": _mean(line["rouge_l"] for line in lines),
    }


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None

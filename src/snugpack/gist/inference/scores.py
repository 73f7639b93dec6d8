"""Joint goal accuracy and the other scores of written calls."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from snugpack.gist.data.case import Case
from snugpack.gist.data.signature import Malformed, same

_WORD = re.compile("[a-z0-9]+")


def rouge_l(target: str, prediction: str) -> float:
    """The F-measure of the longest common subsequence of words, which are runs of ASCII letters and digits."""
    wanted, given = _WORD.findall(target.lower()), _WORD.findall(prediction.lower())
    longest = [0] * (len(given) + 1)  # for each prefix of `given`, against the words of `wanted` so far
    for word in wanted:
        before = longest.copy()
        for n, other in enumerate(given):
            longest[n + 1] = before[n] + 1 if word == other else max(before[n + 1], longest[n])
    return 2 * longest[-1] / max(1, len(wanted) + len(given))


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
        "rouge_l": rouge_l(case.answer, text),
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

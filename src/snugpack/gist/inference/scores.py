"""Joint goal accuracy and the other scores of written calls."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest

from snugpack.gist.data.case import Case, Expected
from snugpack.gist.data.conversations import LEFT_OUT
from snugpack.gist.data.signature import same
from snugpack.gist.inference.calls import Call, read_answer

_WORD = re.compile("[a-z0-9]+")
_UNCOMPARED = re.compile(r"[ ,./\-_*^]")


def rouge_l(target: str, prediction: str) -> float:
    """The F-measure of the longest common subsequence of words, which are runs of ASCII letters and digits."""
    wanted, given = _WORD.findall(target.lower()), _WORD.findall(prediction.lower())
    longest = [0] * (len(given) + 1)  # for each prefix of `given`, against the words of `wanted` so far
    for word in wanted:
        before = longest.copy()
        for n, other in enumerate(given):
            longest[n + 1] = before[n] + 1 if word == other else max(before[n + 1], longest[n])
    return 2 * longest[-1] / max(1, len(wanted) + len(given))


def judge(case: Case, text: str, *, constrained: bool = False) -> dict[str, Any]:
    """One line of the predictions file. Output that is no call gets nothing right. Calls may come in any order."""
    named = case.tool.documentation.name is not None
    signatures = {tool.signature.name: tool.signature for tool in case.tools}
    answer = read_answer(text, list(signatures.values()), named=named, constrained=constrained)
    fits = np.array([[_is_right(case, wanted, call) for call in answer.calls] for wanted in case.calls], dtype=int)
    chose = not answer.fault and sorted(str(c.name) for c in answer.calls) == sorted(c.name for c in case.calls)
    enumerated = {}
    for wanted in case.calls[:1]:
        given = next((call.arguments for call in answer.calls if call.name == wanted.name), None) or {}
        listed = [a.name for a in signatures[wanted.name].arguments.values() if a.values and a.name in wanted.forms]
        enumerated = {name: _has_right(case, given, name, wanted.forms[name]) for name in listed}
    line = {
        "uid": case.uid,
        "function": case.calls[0].name if case.calls else None,
        "prediction": text,
        "target": case.answer,
        "arguments": answer.arguments,
        "fault": answer.fault,
        "correct": chose and (not case.calls or bool(fits[linear_sum_assignment(fits, maximize=True)].all())),
        "enumerated": enumerated,
        "rouge_l": rouge_l(case.answer, text),
        "seen": case.seen,
    }
    return line | ({"right_tools": chose} if named else {}) | ({"category": case.category} if case.category else {})


def _is_right(case: Case, wanted: Expected, call: Call) -> bool:
    given = call.arguments or {}
    known = call.name == wanted.name and given.keys() <= wanted.forms.keys()
    return known and all(_has_right(case, given, name, forms) for name, forms in wanted.forms.items())


def has_accepted_values(given: dict[str, Any], forms: dict[str, list[Any]]) -> bool:
    """Whether a call's arguments are among those that BFCL accepts."""
    return _matches(given, forms)


def _has_right(case: Case, given: dict[str, Any], name: str, forms: list[Any]) -> bool:
    if case.category:
        return _is_accepted(given, name, forms)
    return name in given and any(same(given[name], form) for form in forms)


def _is_accepted(given: dict[str, Any], name: str, forms: Any) -> bool:
    forms = forms if isinstance(forms, list) else [forms]
    return any(_matches(given[name], form) for form in forms) if name in given else LEFT_OUT in forms


def _matches(value: Any, form: Any) -> bool:
    """As BFCL compares: text without its case, spaces and punctuation; an object by what each key accepts."""
    if isinstance(value, str) and isinstance(form, str):
        return len({_UNCOMPARED.sub("", text).lower().replace("'", '"') for text in (value, form)}) == 1
    if isinstance(value, dict) and isinstance(form, dict):
        return value.keys() <= form.keys() and all(_is_accepted(value, key, forms) for key, forms in form.items())
    if isinstance(value, list) and isinstance(form, list):
        return len(value) == len(form) and all(map(_matches, value, form))
    return same(value, form)


def summarise(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Shares are from 0 to 1, and ``None`` where no sample counts towards them."""
    seen, unseen = ([line["correct"] for line in lines if line["seen"] is flag] for flag in (True, False))
    categories = {
        name: [line["correct"] for line in lines if line.get("category") == name]
        for name in dict.fromkeys(line["category"] for line in lines if "category" in line)
    }
    return {
        "samples": len(lines),
        "joint_goal_accuracy": _mean(line["correct"] for line in lines),
        "joint_goal_interval": _interval([line["correct"] for line in lines]),
        "right_tools": _mean(line["right_tools"] for line in lines if "right_tools" in line),
        "categories": [
            {"category": name, "samples": len(right), "accuracy": fmean(right), "interval": _interval(right)}
            for name, right in categories.items()
        ]
        or None,
        "joint_goal_accuracy_seen": _mean(seen),
        "joint_goal_accuracy_unseen": _mean(unseen),
        "seen_samples": len(seen),
        "unseen_samples": len(unseen),
        "enumerated_slot_accuracy": _mean(right for line in lines for right in line["enumerated"].values()),
        "parse_failures": sum(line["fault"] is not None for line in lines),
        "rouge_l": _mean(line["rouge_l"] for line in lines),
    }


def _interval(right: Sequence[bool]) -> list[float]:
    """Wilson's, at 95%."""
    return [round(float(end), 3) for end in binomtest(sum(right), len(right)).proportion_ci(method="wilson")]


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None

"""Ask the held-out requests with the tools as JSON and as tokens, and compare the answers."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from snugpack.gist.learnt.calls import ToolCall
from snugpack.gist.learnt.lessons import Course, Write, groups_of
from snugpack.gist.learnt.prompts import Prompts
from snugpack.models.writing import Limits

_LEAST_CALLS = 2  # lessons that call a tool, from which it counts as taught
_WORST = 3  # tools that are named


@dataclass(frozen=True)
class Compared:
    """One request's calls in each form. ``None`` is a call that is not valid."""

    tool: int | None
    asked: str
    from_json: list[ToolCall] | None
    from_tokens: list[ToolCall] | None


def compare(prompts: Prompts, course: Course, write: Write, limits: Limits, room: int) -> list[Compared]:
    """All tools are on offer, or where they are very many, the group of the request's own."""
    groups = groups_of(prompts, room)
    offers = {None: groups[0]} | {tool: group for group in groups for tool in group}
    as_json = [(one, prompts.tokens(one.messages, offers[one.tool])) for one in course.questions]
    questions = [one for one, tokens in as_json if len(tokens) <= room]
    forms = {
        "Asking with the JSON": [tokens for _, tokens in as_json if len(tokens) <= room],
        "Asking with the tokens": [prompts.tokens(one.messages, offers[one.tool], learnt=True) for one in questions],
    }
    arms = []
    for title, asked in forms.items():
        answers = zip(write(title, asked, limits), questions, strict=True)
        arms.append([prompts.calls(answer, offers[one.tool]) for answer, one in answers])
    texts = (str(one.messages[-1]["content"]) for one in questions)
    return list(map(Compared, (one.tool for one in questions), texts, *arms))


def report(prompts: Prompts, course: Course, compared: list[Compared]) -> tuple[list[int], dict[str, Any]]:
    """Return the tools that are learnt well enough, and the figures.

    A tool stays text if it was hardly taught, or if its tokens missed most of the calls that its JSON made, and two.
    A call is missed too if it loses a value that the request spells.
    """
    names = [one.name for one in prompts.definitions]
    made, missed, differed = Counter[int](), Counter[int](), Counter[int]()
    for one in compared:
        if one.tool is not None and names[one.tool] in _names(one.from_json):
            made[one.tool] += 1
            missed[one.tool] += not _stated(one.from_json, one, names) <= _stated(one.from_tokens, one, names)
            differed[one.tool] += one.from_json != one.from_tokens
    learnt = [
        tool
        for tool, calls in enumerate(course.calls)
        if calls >= _LEAST_CALLS and (missed[tool] < 2 or 2 * missed[tool] <= made[tool])
    ]
    valid = [one for one in compared if one.from_json is not None]
    worst = sorted((tool for tool in learnt if differed[tool]), key=lambda tool: (-missed[tool], -differed[tool]))
    spared = sum(prompts.json_sizes[tool] - len(prompts.starts[tool]) for tool in learnt)
    return learnt, {
        "learnt": len(learnt),
        "stay_text": [name for tool, name in enumerate(names) if tool not in learnt],
        "tokens_before": sum(prompts.json_sizes),
        "tokens_after": sum(prompts.json_sizes) - spared,
        "requests": len(valid),
        "same_tools": sum(
            one.from_tokens is not None and _names(one.from_json) == _names(one.from_tokens) for one in valid
        ),
        "same_calls": sum(one.from_json == one.from_tokens for one in valid),
        "worst": [names[tool] for tool in worst[:_WORST]],
    }


def _stated(calls: list[ToolCall] | None, one: Compared, names: list[str]) -> set[tuple[str, ...]]:
    """Return that the request's tool is called, and its values that the request spells. Others may be made up."""
    own = [call for call in calls or () if one.tool is not None and call.name == names[one.tool]]
    values = (
        (name, str(value).removesuffix(".0").casefold()) for call in own for name, value in call.arguments.items()
    )
    spelt = {
        pair for pair in values if pair[1] and re.search(rf"(?<!\w){re.escape(pair[1])}(?!\w)", one.asked.casefold())
    }
    return {(), *spelt} if own else set()


def _names(calls: list[ToolCall] | None) -> list[str]:
    return sorted(call.name for call in calls or ())

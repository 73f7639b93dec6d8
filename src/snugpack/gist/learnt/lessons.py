"""Write what the new tokens learn from: requests, and the model's own answers with a tool's JSON in sight."""

import json
import operator
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from snugpack.data.examples import Message
from snugpack.errors import SnugpackError
from snugpack.gist.learnt.calls import ToolCall, calling_turn
from snugpack.gist.learnt.prompts import Prompts
from snugpack.gist.learnt.requests import OPENINGS, asking_for_request, asking_for_small_talk
from snugpack.models.writing import Limits

LEARNT, HELD = 8, 3  # requests for each tool
MOST_ON_OFFER = 48  # tools in one prompt
_MOST_OWN = 32  # of the user's requests that are learnt from, for each tool
_FIRST_TOOLS, _LEAST_VALID = 4, 0.1  # a model has to make this share of valid calls of its first few tools
LONGEST_REQUEST, _TEMPERATURE = 56, 0.9

Write = Callable[[str, Sequence[Sequence[int]], Limits], list[list[int]]]
"""Answers prompts, under a title for the progress bar."""


@dataclass(frozen=True)
class Lesson:
    """An answer that is right whenever the tools ``needs`` are on offer, and those in ``excludes`` are not."""

    messages: list[Message]
    answer: list[int]
    needs: list[int]
    excludes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Question:
    """A request that is not learnt from, and the tool that it is for."""

    messages: list[Message]
    tool: int | None


@dataclass(frozen=True)
class Course:
    lessons: list[Lesson]
    questions: list[Question]
    calls: list[int]  # for each tool, the lessons that call it


class Teacher:
    """``limits`` are those of an answer, and ``room`` is the most tokens in a prompt."""

    def __init__(self, prompts: Prompts, write: Write, limits: Limits, room: int, seed: int) -> None:
        self._prompts, self._write, self._limits, self._room = prompts, write, limits, room
        self._rng, self._tools = random.Random(seed), range(len(prompts.definitions))
        self._numbers = {one.name: number for number, one in enumerate(prompts.definitions)}
        self._lessons: list[Lesson] = []
        self._questions: list[Question] = []
        self._written: set[str] = set()  # the requests of earlier rounds
        self._is_held: dict[str, bool] = {}  # for each of the user's chats, by its first request
        self._calling: list[list[tuple[Lesson, list[ToolCall]]]] = [[] for _ in self._tools]

    def course(self, own: Sequence[list[Message]]) -> Course:
        """The model writes requests only for tools that have too few among the user's ``own``."""
        self._teach_own(own)
        self._teach_single_calls(self._tools[:_FIRST_TOOLS], must_succeed=True)
        self._teach_single_calls(self._tools[_FIRST_TOOLS:])
        self._teach_single_calls([tool for tool in self._tools if len(self._calling[tool]) < LEARNT // 2])
        self._teach_the_rest()
        return Course(self._lessons, self._questions, list(map(len, self._calling)))

    def _teach_own(self, requests: Sequence[list[Message]]) -> None:
        """Each is asked among a group of the tools after another, until one has a call for it."""
        waiting = self._rng.sample(requests, min(len(requests), 2 * _MOST_OWN * len(self._tools)))
        declined, met = [], Counter[int | None]()
        for group in groups_of(self._prompts, self._room):
            asked = [Lesson(messages, [], sorted({*group, *self._called_in(messages)})) for messages in waiting]
            answered = self._answered("Answering your requests", asked)
            declined = [(lesson, calls) for lesson, calls in answered if calls == []]
            waiting = [lesson.messages for lesson, _ in declined]
            for lesson, calls in answered:
                if calls:
                    self._take_own(lesson, calls, met)
        for lesson, _ in declined:
            self._take_own(lesson, [], met)

    def _take_own(self, lesson: Lesson, calls: list[ToolCall], met: Counter[int | None]) -> None:
        """Every fourth is held out, and with it the other turns of its chat."""
        tool = self._numbers[calls[0].name] if calls else None
        chat = str(next(message["content"] for message in lesson.messages if message["role"] in ("user", "tool")))
        if self._is_held.get(chat):
            return
        met[tool] += 1
        held = sum(question.tool == tool for question in self._questions)
        if self._is_held.setdefault(chat, held < min(HELD, met[tool] // 4)):
            self._questions.append(Question(lesson.messages, tool))
        elif met[tool] <= _MOST_OWN * (1 if calls else max(1, len(self._tools) // 3)):
            needs = sorted({*self._called_in(lesson.messages), *(self._numbers[call.name] for call in calls)})
            self._add(Lesson(lesson.messages, lesson.answer, needs or [self._rng.choice(self._tools)]), calls)

    def _teach_single_calls(self, tools: Sequence[int], *, must_succeed: bool = False) -> None:
        held = Counter(question.tool for question in self._questions)
        wanted = [tool for tool in tools for _ in range(HELD - held[tool] + max(0, LEARNT - len(self._calling[tool])))]
        chats = [asking_for_request(self._prompts.definitions[tool], self._rng) for tool in wanted]
        texts = self._requests(chats, OPENINGS)
        pairs = zip(wanted, texts, strict=True)
        asked, written = [], dict.fromkeys(pair for pair in pairs if pair[1] and pair[1] not in self._written)
        self._written.update(texts)
        counts = Counter(tool for tool, _ in written)
        for tool, text in written:
            held[tool] += 1
            if held[tool] <= min(HELD, (counts[tool] + len(self._calling[tool])) // 3):
                self._questions.append(Question(_user(text), tool))
            else:
                asked.append(Lesson(_user(text), [], [tool]))
        in_words: set[int] = set()  # a tool gets one answer that asks back or declines
        for lesson, calls in self._answered("Answering", asked):
            if calls or (calls is not None and lesson.needs[0] not in in_words):
                self._add(lesson, calls)
                in_words.update([] if calls else lesson.needs)
        valid = sum(map(len, self._calling))
        if must_succeed and valid < max(1, _LEAST_VALID * LEARNT * len(tools)):
            names = ", ".join(self._prompts.definitions[tool].name for tool in tools)
            raise SnugpackError(
                f"With their JSON in sight, the model made {valid} valid calls of {names} for {len(asked)} requests, "
                "so it cannot teach them. Name a model that calls tools well, or give real requests as data.train."
            )

    def _teach_the_rest(self) -> None:
        """Teach several calls, turns after a result, and no call for small talk or for a tool not on offer."""
        rng, able = self._rng, [tool for tool in self._tools if self._calling[tool]]
        several, in_words = [], []
        for place, tool in enumerate(able):
            singles = [pair for pair in self._calling[tool] if len(pair[0].messages) == 1] or self._calling[tool]
            (first, calls), partner = singles[0], able[place - place % 2]
            second = rng.choice(self._calling[partner][tool == partner :] or self._calling[partner])[0]
            text = f"{first.messages[-1]['content']} Also: {second.messages[-1]['content']}"
            several.append(Lesson(_user(text), [], sorted({*first.needs, *second.needs})))
            in_words.append(Lesson([*first.messages, *_after(calls, rng)], [], first.needs))
            others = [other for other in self._tools if other != tool]
            for lesson, _ in singles[-2:] if others else ():
                other = rng.choice([one for one in others if one not in lesson.needs] or others)
                in_words.append(Lesson(lesson.messages, [], [other], [one for one in lesson.needs if one != other]))
        for place, text in enumerate(dict.fromkeys(filter(None, self._requests(asking_for_small_talk())))):
            if place % 4 == 0:
                self._questions.append(Question(_user(text), None))
            else:
                in_words.append(Lesson(_user(text), [], [self._tools[place % 3 % len(self._tools)]]))
        answered = self._answered("Answering requests for several calls", several)
        self._lessons += [lesson for lesson, made in answered if made and len(made) > 1]
        answered = self._answered("Answering in words", in_words)
        self._lessons += [lesson for lesson, made in answered if made == []]

    def _requests(self, chats: Sequence[list[Message]], openings: Sequence[str] = ("",)) -> list[str]:
        """Return the first line that the model writes for each after an opening, or nothing if it does not end."""
        prompts, ends = self._prompts, self._limits.ends

        def has_line(answer: Sequence[int]) -> bool:
            return "\n" in prompts.text(answer).lstrip()

        limits = Limits(ends=ends, most=LONGEST_REQUEST, is_enough=has_line, temperature=_TEMPERATURE)
        starts = [prompts.tokenizer.encode(self._rng.choice(openings), add_special_tokens=False) for _ in chats]
        asked = [(prompts.tokens(chat) + start)[-self._room :] for chat, start in zip(chats, starts, strict=True)]
        answers = list(map(operator.add, starts, self._write("Writing requests", asked, limits)))
        lines = [prompts.tokenizer.decode(one, skip_special_tokens=True).strip().partition("\n")[0] for one in answers]
        return [
            line.strip('" ') if answer[-1] in ends or has_line(answer) else ""
            for line, answer in zip(lines, answers, strict=True)
        ]

    def _answered(self, title: str, asked: Sequence[Lesson]) -> list[tuple[Lesson, list[ToolCall] | None]]:
        """The model sees the tools that each lesson ``needs``. A chat that is too long for it is left out."""
        prompts = [(one, self._prompts.tokens(one.messages, one.needs)) for one in asked]
        fitting = [(one, tokens) for one, tokens in prompts if len(tokens) <= self._room]
        answers = self._write(title, [tokens for _, tokens in fitting], self._limits)
        return [
            (Lesson(one.messages, answer, one.needs, one.excludes), self._prompts.calls(answer, one.needs))
            for (one, _), answer in zip(fitting, answers, strict=True)
        ]

    def _add(self, lesson: Lesson, calls: list[ToolCall]) -> None:
        self._lessons.append(lesson)
        for name in dict.fromkeys(call.name for call in calls):
            self._calling[self._numbers[name]].append((lesson, calls))

    def _called_in(self, messages: list[Message]) -> list[int]:
        names = (call["function"]["name"] for message in messages for call in message.get("tool_calls", ()))
        return [self._numbers[name] for name in names if name in self._numbers]


def groups_of(prompts: Prompts, room: int) -> list[list[int]]:
    """Return the tools in as few groups as can be on offer as JSON, with half of the room left for the chat."""
    groups: list[list[int]] = [[]]
    tokens = 0
    for number, size in enumerate(prompts.json_sizes):
        if groups[-1] and (len(groups[-1]) == MOST_ON_OFFER or tokens + size > room // 2):
            groups.append([])
            tokens = 0
        groups[-1].append(number)
        tokens += size
    return groups


def _user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _after(calls: list[ToolCall], rng: random.Random) -> list[Message]:
    """Return the turn with these calls, and a made-up result for each."""
    turn = calling_turn(calls)
    results = (
        {"status": "ok", "id": rng.randrange(1000, 10_000)},
        {"result": round(rng.uniform(1, 500), 1)},
        {"error": rng.choice(["not found", "permission denied", "timed out"])},
    )
    about = [{"name": call["function"]["name"], "tool_call_id": call["id"]} for call in turn["tool_calls"]]
    return [turn, *({"role": "tool", "content": json.dumps(rng.choice(results)), **one} for one in about)]

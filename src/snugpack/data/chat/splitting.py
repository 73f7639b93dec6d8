"""``data.too_long=split`` for chats. Each piece is a chat of its own, which the template writes afresh."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from snugpack.data.examples import Chat, Message
from snugpack.plan.sample import TokenPath


def halves(chat: Chat) -> list[Chat]:
    """Cut between exchanges, if there are several. Both keep the system message, the tools and the arguments."""
    messages, answers = chat.messages, chat.answers
    starts = [n for n in range(answers[0] + 1, answers[-1]) if messages[n]["role"] == "user"]
    if not starts:
        return []
    middle = starts[len(starts) // 2]
    system = messages[:1] if messages[0]["role"] == "system" else []
    return [replace(chat, messages=messages[:middle]), replace(chat, messages=system + messages[middle:], context=0)]


def is_episode(chat: Chat) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)


@dataclass(frozen=True)
class Episode:
    """A chat with tool calls. With the turns that are learnt in capitals, and room for two of them::

        episode   system task CALL1 result1 CALL2 result2 CALL3 result3 ANSWER
        pieces    system task CALL1 result1 CALL2
                  system task call2 result2 CALL3 result3 ANSWER

    A turn answers the result before it, so a piece repeats that result and its call as context.
    """

    chat: Chat
    tokenise: Callable[[Chat], list[TokenPath]]

    def split(self, length: int) -> tuple[list[list[TokenPath]], int]:
        """Pieces of at most ``length``, and the tokens of the turns that not even a piece of their own could hold."""
        answers, pieces, lost, first = self.chat.answers, [], 0, 0
        while first < len(answers):
            count, paths = self._longest(answers[first:], length)
            if count:
                pieces.append(paths)
            else:
                lost += self._own_tokens(answers[first], paths)
            first += count or 1
        return pieces, lost

    def _longest(self, answers: list[int], length: int) -> tuple[int, list[TokenPath]]:
        """How many of these turns fit in a piece, and its paths. If none does, the first one's paths."""

        @cache
        def paths(count: int) -> list[TokenPath]:
            return self.tokenise(self._piece(answers[0], answers[count - 1]))

        def is_over(count: int) -> bool:
            return max(map(len, paths(count))) > length

        over = 1
        while over <= len(answers) and not is_over(over):  # so that the work follows the piece, not the episode
            over *= 2
        count = bisect_left(range(min(over, len(answers) + 1)), True, over // 2 + 1, key=is_over) - 1
        return count, paths(count or 1)

    def _piece(self, first: int, last: int) -> Chat:
        context = list(self._context(first))
        return replace(self.chat, messages=context + self.chat.messages[first : last + 1], context=len(context))

    def _context(self, place: int) -> Iterator[Message]:
        """System messages, the user's first and latest words, and the turn before this one.

        Each comes with the whole turn that it follows, so that roles alternate and calls keep their results.
        """
        messages, turns = self.chat.messages, self._turns[: self._turns.index(place) + 1]
        spans = [messages[start:end] for start, end in zip([0, *turns], turns, strict=False)]
        roles = [{message["role"] for message in span} for span in spans]
        asked = [n for n, own in enumerate(roles) if "user" in own]
        for number, span in enumerate(spans):
            if number in (0, *asked[:1], *asked[-1:], len(spans) - 1) or "system" in roles[number]:
                yield from span

    def _own_tokens(self, place: int, paths: list[TokenPath]) -> int:
        """Of a turn and what it answers, given the paths of a piece that holds it alone."""
        context = list(self._context(place))
        earlier = [n for n, message in enumerate(context) if n and message["role"] == "assistant"]
        if not earlier:
            return len(paths[-1].at)
        before = [*context[: earlier[-1]], {**context[earlier[-1]], "weight": 1}]
        start = self.tokenise(replace(self.chat, messages=before, context=earlier[-1]))[-1]
        return max(len(paths[-1]) - len(start), len(paths[-1].at))

    @cached_property
    def _turns(self) -> list[int]:
        return [n for n, message in enumerate(self.chat.messages) if n and message["role"] == "assistant"]

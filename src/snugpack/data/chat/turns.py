"""Each assistant turn of a chat: the prompt that the model gets at inference, and what it then has to write."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from snugpack.data.chat import omissions
from snugpack.data.chat.endings import Endings
from snugpack.data.chat.reasoning import CLOSE, OPEN, SWITCHES, ReasoningBlock, with_reasoning_apart
from snugpack.data.chat.template import ANSWER, ANSWERED, QUESTION, Renderer
from snugpack.data.examples import Message
from snugpack.errors import SnugpackError

_FEW = 16  # turns that are each rendered after the whole chat before them


class Turn(NamedTuple):
    prompt: str
    answer: str  # with the token that ends it


@dataclass(frozen=True)
class Turns:
    """``remarks`` collects where an answer had to depart from what the template writes."""

    render: Renderer
    endings: Endings
    block: ReasoningBlock
    remarks: set[str]

    def of(self, messages: list[Message], wanted: list[int]) -> Iterator[Turn]:
        """The turns at the increasing places ``wanted``."""
        if len(wanted) > _FEW and (added := self._additions(messages, wanted)):
            return map(Turn, accumulate(turn.prompt for turn in added), (turn.answer for turn in added))
        return (self._last(messages[: end + 1], start) for start, end in pairwise([0, *wanted]))

    def _additions(self, messages: list[Message], wanted: list[int]) -> list[Turn] | None:
        """Each turn with only what its prompt adds to the one before, or nothing if the template rewrites prompts.

        Rendering every prompt takes time with the square of the turns. So each turn is rendered after just the chat's
        opening and the turn before it, and the sum is compared with the whole at turns 2, 4, 8, ... and the last.
        """
        opening = messages[: next(n for n, message in enumerate(messages) if n and message["role"] == "assistant")]
        first = self.render(opening, ask=True)
        added = [self._last(messages[: wanted[0] + 1], 0)]
        for count, (start, end) in enumerate(pairwise(wanted), 2):
            try:
                turn = self._last(opening + messages[start : end + 1], len(opening))
            except SnugpackError:
                return None
            if not turn.prompt.startswith(first):
                return None
            added.append(Turn(turn.prompt[len(first) :], turn.answer))
            checked = count.bit_count() == 1 or count == len(wanted)
            if checked and self._last(messages[: end + 1], end) != ("".join(one.prompt for one in added), turn.answer):
                return None
        return added

    def _last(self, messages: list[Message], unchecked: int) -> Turn:
        """The last message's turn. The prompt has to hold the messages from ``unchecked`` on."""
        *history, message = messages
        prompt = self.render(history, ask=True)
        omissions.check_context(self.render, history, unchecked, prompt)
        written, calls = self.render(messages), "tool_calls" in message
        if written.startswith(prompt):
            answer = written[len(prompt) :]
        else:  # it may be the history that is written in another way once the turn follows
            asked, written = self._after_history(history, None), self._after_history(history, message)
            answer = written[len(asked) :] if written.startswith(asked) else ""
        answer, apart = answer and self.endings.cut(answer, calls=calls), with_reasoning_apart(message)
        reasoning, block = apart.get("reasoning_content", ""), self.block
        unclosed = block.is_open(prompt) and CLOSE not in answer and block.closer.strip() not in answer
        if not answer or unclosed or not omissions.holds(answer, reasoning):
            as_typed = not (answer or block.is_open(prompt) or block.is_closed(prompt)) and CLOSE in written
            answer = self.endings.cut(self._composed(history, message if as_typed else apart, prompt), calls=calls)
        omissions.check_answer(answer, apart)
        if apart["content"].lstrip().startswith(OPEN) and CLOSE not in apart["content"]:
            raise SnugpackError(f"an answer opens {OPEN} and never closes it, so it has been cut short.")
        return Turn(prompt, answer)

    def _composed(self, history: list[Message], message: Message, prompt: str) -> str:
        """For a turn that the template does not write as a continuation of its own prompt, or not whole."""
        reasoning, block = message.get("reasoning_content", ""), self.block
        asked = self._after_history(history, None)
        header = self._after_history(history, ANSWERED).partition(ANSWER)[0]
        written = self._after_history(history, {key: message[key] for key in message.keys() - {"reasoning_content"}})
        if not written.startswith(header.rstrip()) or not prompt.endswith(asked):
            raise SnugpackError(
                "the chat template writes a turn in a way that cannot follow its own prompt for that turn. "
                "Give another with data.chat_template."
            )
        body = written.removeprefix(header if written.startswith(header) else header.rstrip())
        if block.is_open(prompt):
            if not reasoning:
                self.remarks.add("answers without reasoning, which learn to close the prompt's reasoning block at once")
            return reasoning + block.closer + body
        lead = header[len(asked) :] if header.startswith(asked) else ""
        if not reasoning:
            return lead + body
        if block.is_closed(prompt):
            raise SnugpackError(
                f"an answer has reasoning, but the chat template's prompt turns it off. {self._turned_off(history)}"
            )
        self.remarks.add(f"reasoning that the chat template leaves out, trained after {block.opener.strip()}")
        return lead + block.opener + reasoning + block.closer + body

    def _after_history(self, history: list[Message], message: Message | None) -> str:
        """What the template writes after the history's last text: for this message, or without one to ask for it."""
        marked = [*history[:-1], omissions.with_text(history[-1], QUESTION)]
        written = self.render(marked, ask=True) if message is None else self.render([*marked, message])
        return written.partition(QUESTION)[2]

    def _turned_off(self, history: list[Message]) -> str:
        for name, value in SWITCHES.items():
            prompt = self.render.with_args({name: value}).attempt(history, ask=True)
            if prompt and not self.block.is_closed(prompt):
                return f"Set data.template_args.{name}={str(value).lower()}, or remove the reasoning."
        return "Remove the reasoning, or give another template with data.chat_template."

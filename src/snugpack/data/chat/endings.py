"""The token with which a template's assistant ends its turn."""

import re
from collections.abc import Collection
from functools import cached_property
from os.path import commonprefix

from snugpack.data.chat.template import ANSWER, ANSWERED, ARGUMENT, ASKED, CALLED, RETURNED, Template
from snugpack.data.encoding import any_of

USUAL_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>")
"""With these, other models' answers end in files. ``</s>`` is not among them, since it also closes a tag of HTML."""


class Endings:
    """``stops`` are the tokens at which the model's generation stops, the end token first."""

    def __init__(self, template: Template, specials: Collection[str], stops: list[str]) -> None:
        self._template, self._stops = template, stops
        self._special = any_of(template.written({*specials, *stops}, tools=True) | set(stops))
        last = template.plain.attempt([ASKED, ANSWERED]).partition(ANSWER)[2]
        earlier = template.plain.attempt([ASKED, ANSWERED, ASKED], ask=True).partition(ANSWER)[2]
        self._written = self._closing(last, earlier)
        self.after_text = self._written or self._following(last, earlier)

    @cached_property
    def after_calls(self) -> str:
        render = self._template.calling
        last = render.attempt([ASKED, CALLED]).partition(ARGUMENT)[2]
        stop = any_of([self.after_text, *self._stops]).search(last)
        if stop:
            return stop[0]
        closing = [token for token in self._special.findall(last) if last.rstrip().endswith(token)]
        if closing and self._written:
            return closing[-1]
        return self._following(last, render.attempt([ASKED, CALLED, RETURNED], ask=True).partition(ARGUMENT)[2])

    @cached_property
    def tokens(self) -> list[str]:
        return list(dict.fromkeys([self.after_text, self.after_calls, *self._stops]))

    def cut(self, answer: str, *, calls: bool) -> str:
        """The answer up to and with its first stop, which is added if the template writes none."""
        stop = self._stop.search(answer)
        if stop:
            return answer[: stop.end()]
        return answer.rstrip() + (self.after_calls if calls else self.after_text)

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of(self.tokens)

    def _closing(self, last: str, earlier: str) -> str | None:
        """From what follows an answer at the end of a chat, and what follows it when the chat goes on.

        Cohere closes the response and then the turn, so the last token counts. Phi adds an end token to the whole
        chat and one Llama template starts a new turn, and those do not.
        """
        tokens = self._special.findall(last)
        always = self._special.findall(commonprefix([last, earlier]))  # noqa: RUF071
        if always and not self._special.sub("", last).strip():
            return next((token for token in always if token in self._stops), always[-1])
        return tokens[0] if tokens else None

    def _following(self, last: str, earlier: str) -> str:
        """GLM closes no turn, and stops at the token that opens the next."""
        following = earlier.removeprefix(last.rstrip()).lstrip()
        return next((stop for stop in self._stops if following.startswith(stop)), self._stops[0])

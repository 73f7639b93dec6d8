"""Chats with tools on offer, as the tokens that a server would make of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from snugpack.data.chat.reasoning import CLOSE, OPEN, SWITCHES
from snugpack.data.examples import Message
from snugpack.data.tokens import ExampleTokenizer
from snugpack.errors import SnugpackError
from snugpack.gist.learnt.calls import CallSyntax, ToolCall
from snugpack.gist.learnt.definitions import Definition, first_tokens
from snugpack.gist.learnt.template import Shortening, as_saved

_WORDS = 40  # tokens of an answer in words that are enough to learn from, and to know that it makes no call


class Prompts:
    """Gives the tokenizer its new tokens. Tools are known by their number in ``definitions``."""

    def __init__(self, tokenizing: ExampleTokenizer, definitions: Sequence[Definition], share: float) -> None:
        self.tokenizer: Any = tokenizing.stock
        if self.tokenizer is None or not self.tokenizer.chat_template or tokenizing.chats.template.calling.needs:
            raise SnugpackError("Its chat template writes no tools. Name a model that was trained to call them.")
        template = tokenizing.chats.template
        if "learnt_tools" in template.source:
            raise SnugpackError("It has learnt tools already. Name its base, with a file of all the tools.")
        plain = {name: False for name, value in SWITCHES.items() if value is True and template.reads(name)}
        self._render = replace(template.calling, args=plain | dict(template.calling.args))
        switched_off = [name for name in plain if not self._render.args[name]]
        self._shortening, self._syntax = Shortening(self._render, switched_off), CallSyntax(self._render)
        self.definitions, self.ends = definitions, tokenizing.chats.end_ids
        self.starts = [first_tokens(one, self.tokenizer, share) for one in definitions]
        self.json_sizes = [len(self.tokenizer.tokenize(one.text, verbose=False)) for one in definitions]
        self.first_id = len(self.tokenizer)
        names = [[f"<|tool_{n}_{place}|>" for place in range(len(ids))] for n, ids in enumerate(self.starts)]
        self.tokenizer.add_tokens([name for own in names for name in own], special_tokens=True)
        self._known = list(zip(definitions, map("".join, names), strict=True))
        self._shortened = replace(self._render, sources=self._shortening.sources(self._known))

    def tokens(self, messages: list[Message], offer: Sequence[int] = (), *, learnt: bool = False) -> list[int]:
        """Return the prompt of the next turn. With ``learnt`` tools are their tokens, and otherwise their JSON."""
        tools = [self.definitions[number].offered for number in offer]
        text = replace(self._shortened if learnt else self._render, tools=tools)(messages, ask=True)
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def template(self, learnt: Sequence[int]) -> str | dict[str, str]:
        return as_saved(self._shortening.sources([self._known[number] for number in learnt]))

    def text(self, answer: Sequence[int]) -> str:
        return self.tokenizer.decode(list(answer), clean_up_tokenization_spaces=False)

    def calls(self, answer: Sequence[int], offer: Sequence[int]) -> list[ToolCall] | None:
        """Return ``None`` for an answer with a call that is not valid, or that was cut off."""
        signatures = {self.definitions[number].name: self.definitions[number].signature for number in offer}
        calls = self._syntax.read(self.text(answer), signatures)
        return None if calls and answer[-1] not in self.ends else calls

    def is_enough(self, answer: Sequence[int]) -> bool:
        """Whether an answer has shown that it is one in words."""
        if len(answer) % _WORDS:
            return False
        text = self.text(answer)
        return not self._syntax.begins_call(text) and (OPEN not in text or CLOSE in text)

"""Constrained decoding: the form of the answers to a set of tools, as a grammar for llguidance.

It holds the model to known names and listed values. Any other value is free JSON, and is checked afterwards. To steer
it towards its schema would only put another value in the place of the one that the model meant.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, hf
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL
from snugpack.gist.data.signature import NO_PREFERENCE, UNSAID, Argument, Signature

_BITS = 64  # a rule's parameter remembers this many arguments as written. A repeat of a later one ends the call
# JSON on one line. A backslash may stand before anything, since a model that copies a path does not double it.
_JSON = r"""
value: TEXT | NUMBER | "true" | "false" | "null" | array | object
array: "[" (value (COMMA value)*)? "]"
object: /\{ ?/ (member (COMMA member)*)? / ?\}/
member: TEXT /: ?/ value
COMMA: /, ?/
TEXT: /"([^"\\\x00-\x1F]|\\[^\x00-\x1F])*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
"""


class Constraint:
    """Follows one answer."""

    def __init__(self, matcher: LLMatcher, end: int) -> None:
        self._matcher, self._end, self._count = matcher, end, 0
        self.overruled: dict[int, int] = {}  # the model's own token, at each place where it did not fit

    def next_token(self, logits: Tensor, likeliest: int) -> int:
        """The likeliest token that fits. A trained model's own choice nearly always does, which saves the mask."""
        token = self._fitting(logits, likeliest)
        if token != likeliest:
            self.overruled[self._count] = likeliest
        self._count += 1
        return token

    def _fitting(self, logits: Tensor, likeliest: int) -> int:
        matcher = self._matcher
        if matcher.is_accepting() if likeliest == self._end else matcher.try_consume_tokens([likeliest]):
            return likeliest
        if matcher.is_stopped():
            return self._end
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8).nonzero()[:, 0]
        token = int(allowed[logits[allowed.to(logits.device)].argmax()]) if len(allowed) else self._end
        return token if matcher.consume_token(token) else self._end


class Grammars:
    """For one tokenizer. ``named`` is whether a call begins with its tool's name."""

    def __init__(self, tokenizer: Any, *, named: bool) -> None:
        try:
            self._tokenizer: LLTokenizer = hf.from_tokenizer(tokenizer)
        except ValueError as error:
            raise SnugpackError(f"This tokenizer cannot be constrained ({error}). Set gist.constrain=false.") from None
        self._named = named
        self._last: tuple[str, LLMatcher] | None = None

    def constraints(self, signatures: Sequence[Signature], count: int, *, choose: bool) -> list[Constraint]:
        """With ``choose``, an answer is any number of calls. Otherwise it is one."""
        call = self._named_call if self._named else self._call
        lines = [f"call: {' | '.join(f't{n}' for n in range(len(signatures)))}"]
        lines += [line for n, signature in enumerate(signatures) for line in call(f"t{n}", signature)]
        # SentencePiece begins with a space.
        start = f'({_literal(NO_CALL)} | call ("\\n" call)*)' if choose else "call"
        grammar = "\n".join([f'start: " "? {start}', *lines, _JSON])
        if self._last is None or self._last[0] != grammar:
            self._last = grammar, LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher = self._last[1]
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise SnugpackError(f"These tools make too large a grammar ({reason}). Offer fewer at a time.")
        return [Constraint(matcher.deep_copy(), self._tokenizer.eos_token) for _ in range(count)]

    def _named_call(self, rule: str, signature: Signature) -> list[str]:
        """Every argument comes in its turn. Any may be unsaid, so that none is invented."""
        keys = [_literal(f"{',' if n else ''} {json.dumps(slot)}: ") for n, slot in enumerate(signature.arguments)]
        pairs = " ".join(f"{key} {rule}_{n}" for n, key in enumerate(keys))
        return [
            f'{rule}: {_literal(json.dumps(signature.name) + ": {")} {pairs} " }}"',
            *(f"{rule}_{n}: {self._value(argument)}" for n, argument in enumerate(signature.arguments.values())),
        ]

    def _call(self, rule: str, signature: Signature) -> list[str]:
        """Arguments come in any order and at most once. None is forced, so that none is invented."""
        count = len(signature.arguments)
        if not count:
            return [f'{rule}: "{{ }}"']
        choices, values = [], []
        for n, (slot, argument) in enumerate(signature.arguments.items()):
            rest = f"{rule}_rest::set_bit({n}) %if bit_clear({n})" if n < _BITS else f"{rule}_rest::_"
            choices.append(f"{_literal(json.dumps(slot) + ': ')} {rule}_{n} {rest}")
            values.append(f"{rule}_{n}: {self._value(argument)}")
        more = f" %if not(is_ones([0:{count}]))" if count <= _BITS else ""
        return [
            f'{rule}: "{{" (" }}" | " " {rule}_next::0x0)',
            f"{rule}_next::_ : " + "\n  | ".join(choices),
            f'{rule}_rest::_ : " }}"\n  | ", " {rule}_next::_{more}',
            *values,
        ]

    def _value(self, argument: Argument) -> str:
        if not argument.values:
            return "value"
        keys = [*argument.values, NO_PREFERENCE]
        if self._named:  # text may begin with a space, which is taken off again
            keys += [UNSAID, *(f" {key}" for key in keys)]
        return " | ".join(_literal(json.dumps(key, ensure_ascii=False)) for key in dict.fromkeys(keys))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

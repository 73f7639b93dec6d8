"""Constrained decoding: the answers that fit a set of tools, as a grammar for llguidance."""

import json
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, hf
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL
from snugpack.gist.data.schemas import CHOICES, Json, subschemas
from snugpack.gist.data.signature import NO_PREFERENCE, UNSAID, Argument, Signature

_BITS = 64  # a rule's parameter remembers this many arguments as written. A repeat of a later one ends the call
_TEXT = b'": "'
_OPTIONS = {  # JSON as training wrote it. What the library cannot enforce is checked afterwards, in calls.py
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


class Constraint:
    """Follows one answer. With ``spaced``, the space that begins a text is kept from the grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, *, spaced: bool) -> None:
        self._matcher, self._tokenizer, self._end, self._spaced = matcher, tokenizer, tokenizer.eos_token, spaced
        self._tail, self._count = b"", 0
        self.overruled: dict[int, int] = {}  # the model's own token, at each place where it did not fit

    def next_token(self, logits: Tensor, likeliest: int) -> int:
        """The likeliest token that fits. A trained model's own choice nearly always does, which saves the mask."""
        token = likeliest if self._takes_spaced(likeliest) else self._fitting(logits, likeliest)
        if token != likeliest:
            self.overruled[self._count] = likeliest
        self._count += 1
        if self._spaced:
            self._tail = (self._tail + self._tokenizer.decode_bytes([token]))[-len(_TEXT) :]
        return token

    def _takes_spaced(self, token: int) -> bool:
        if self._tail != _TEXT or (text := self._tokenizer.decode_bytes([token]))[:1] != b" ":
            return False
        rest = self._tokenizer.tokenize_bytes(text[1:])
        return self._matcher.validate_tokens(rest) == len(rest) and self._matcher.consume_tokens(rest)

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
        self._values: dict[str, str] = {}
        self._last: tuple[str, LLMatcher] | None = None

    def constraints(self, signatures: Sequence[Signature], count: int, *, choose: bool) -> list[Constraint]:
        """With ``choose``, an answer is any number of calls. Otherwise it is one."""
        call = self._named_call if self._named else self._call
        lines = [f"call: {' | '.join(f't{n}' for n in range(len(signatures)))}"]
        lines += [line for n, signature in enumerate(signatures) for line in call(f"t{n}", signature)]
        # SentencePiece begins with a space.
        start = f'({_literal(NO_CALL)} | call ("\\n" call)*)' if choose else "call"
        grammar = "\n".join([f'start: " "? {start}', *lines])
        if self._last is None or self._last[0] != grammar:
            self._last = grammar, LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher = self._last[1]
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise SnugpackError(f"These tools make too large a grammar ({reason}). Offer fewer at a time.")
        return [Constraint(matcher.deep_copy(), self._tokenizer, spaced=self._named) for _ in range(count)]

    def _named_call(self, rule: str, signature: Signature) -> list[str]:
        """Every argument comes in its turn. Any may be unsaid, so that none is invented."""
        keys = [_literal(f"{',' if n else ''} {json.dumps(slot)}: ") for n, slot in enumerate(signature.arguments)]
        pairs = " ".join(f"{key} {rule}_{n}" for n, key in enumerate(keys))
        values = [self._value(argument, signature.rules_of(argument)) for argument in signature.arguments.values()]
        return [
            f'{rule}: {_literal(json.dumps(signature.name) + ": {")} {pairs} " }}"',
            *(f"{rule}_{n}: {value} | {_literal(json.dumps(UNSAID))}" for n, value in enumerate(values)),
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
            values.append(f"{rule}_{n}: {self._value(argument, signature.rules_of(argument))}")
        more = f" %if not(is_ones([0:{count}]))" if count <= _BITS else ""
        return [
            f'{rule}: "{{" (" }}" | " " {rule}_next::0x0)',
            f"{rule}_next::_ : " + "\n  | ".join(choices),
            f'{rule}_rest::_ : " }}"\n  | ", " {rule}_next::_{more}',
            *values,
        ]

    def _value(self, argument: Argument, rules: Json) -> str:
        if argument.values:
            keys = dict.fromkeys([*argument.values, NO_PREFERENCE])
            return " | ".join(_literal(json.dumps(key, ensure_ascii=False)) for key in keys)
        key = json.dumps([argument.types, rules])
        if key not in self._values:
            value = self._json(argument.types, rules)
            # A model that learned on SGD quotes its numbers.
            numeric = argument.types and set(argument.types) <= {"integer", "number", "null"}
            quoted = [f'"\\"" {value} "\\""'] if numeric else []
            self._values[key] = " | ".join([value, *quoted, _literal(json.dumps(NO_PREFERENCE))])
        return self._values[key]

    def _json(self, types: list[str], rules: Json) -> str:
        """The closest to ``rules`` that the library takes: all of them, all but patterns, or only the types."""
        closed = deepcopy(rules)
        for schema in subschemas(closed, skip=("allOf", "not", "if")):
            if schema.get("properties") and not schema.keys() & {"allOf", "$ref", "patternProperties", *CHOICES}:
                schema.setdefault("additionalProperties", False)
        plain = deepcopy(closed)
        for schema in subschemas(plain):
            for key in "pattern", "format", "patternProperties":
                schema.pop(key, None)
        for schema in closed, plain, {"type": types} if types else {}:
            value = f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}"
            if not LLMatcher.validate_grammar_with_warnings(f"start: {value}")[0]:
                break
        return value


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

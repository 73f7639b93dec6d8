"""Which of its run's keys a query sees, and what a layer does to the scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


class Unpackable(Exception):
    """The model asks for something that attention over runs would get wrong. The message says what."""


class CausalAttention(Unpackable):
    """The model was tried as an encoder, and its attention is causal."""


@dataclass(frozen=True)
class Rule:
    """A layer's mask as a function of positions."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query if self.causal else torch.ones_like(key <= query)
        if self.window is not None:
            seen = seen & ((query - key).abs() < self.window)
        if self.chunk is not None:
            seen = seen & (query // self.chunk == key // self.chunk)
        return seen

    def within(self, length: int) -> "Rule":
        """The same rule, without limits that paths of this length never reach."""
        window, chunk = (size if size is not None and size < length else None for size in (self.window, self.chunk))
        return Rule(self.causal, window, chunk)


def read_rule(mask_function: Callable[..., Tensor], size: int | None, longest: int = 1 << 30) -> Rule:
    """Name the rule behind a transformers mask function by asking it about the places where rules differ.

    One that looks tokens up in a table has no answer beyond the pass, whose paths have at most ``longest`` tokens.
    """
    rules = [Rule(), Rule(causal=False)]
    places = [(0, 0), (0, 1), (1, 0), (1 << 20, 0), (1 << 20, 1 << 19)]
    if size:
        rules += [Rule(window=size), Rule(chunk=size), Rule(False, window=size + 1), Rule(False, window=size)]
        places += [(size - 1, 0), (size, 0), (size + 1, 0), (size, 1), (size, size - 1), (0, size), (0, size + 1)]
        places += [(2 * size + 1, key) for key in (0, 1, size + 1, size + 2)]
    zero, known = torch.tensor(0), {}
    for place in places:
        try:
            known[place] = bool(mask_function(zero, zero, *torch.tensor(place)))
        except IndexError:
            if max(place) < longest:
                raise Unpackable("its attention mask does not cover the pass") from None
    (queries, keys), answers = torch.tensor(list(known)).unbind(1), torch.tensor(list(known.values()))
    for rule in rules:
        if torch.equal(rule.sees(queries, keys), answers):
            return rule
    raise Unpackable("its attention mask is not causal, a sliding window or chunks")


@dataclass(frozen=True)
class Scoring:
    rule: Rule
    scale: float
    dropout: float = 0.0
    softcap: float | None = None

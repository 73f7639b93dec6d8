"""Attention for writing many answers behind one forest of prompts, a token of each at a time.

Every key is held once, however many answers see it, and a mask says which those are.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attention.kept import Kept
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.devices import to_device
from snugpack.plan.batches import Forest
from snugpack.plan.sample import Ints


class SharedCache:
    """``prompts`` has left its keys in ``kept``. Each of its paths may get ``most`` more tokens."""

    def __init__(self, prompts: Forest, kept: Kept, most: int) -> None:
        self.size, rows = len(prompts.tokens), len(prompts.places)
        room = self.size + rows * most
        self.positions = np.pad(prompts.positions, (0, room - self.size))
        self.sees = np.zeros((rows, room), dtype=bool)
        for own, places in zip(self.sees, prompts.places, strict=True):
            own[places] = True
        self.layers = {layer: [_with_room(x, room) for x in entry.tensors] for layer, entry in kept.entries.items()}

    def step(self, tokens: Forest, rows: Ints) -> Runs:
        """Return the runs of a pass that has the next token of each of these rows."""
        places = self.size + np.arange(len(rows))
        self.positions[places], self.sees[rows, places] = tokens.positions, True
        self.size += len(rows)
        return _Step(tokens, self, rows)


class _Step(Runs):
    def __init__(self, tokens: Forest, cache: SharedCache, rows: Ints) -> None:
        super().__init__(tokens, causal=True)
        self._cache, self._rows = cache, rows
        self._hidden: dict[Rule, Tensor] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scoring: Scoring, layer: Any = None
    ) -> Tensor:
        keys, values = (held[:, : self._cache.size] for held in self._cache.layers[layer])
        keys[:, -len(k) :], values[:, -len(v) :] = k.transpose(0, 1), v.transpose(0, 1)
        rows, heads, _ = q.shape
        queries = (q.to(keys.dtype) * scoring.scale).transpose(0, 1).reshape(len(keys), -1, q.shape[2])
        scores = (queries @ keys.mT).view(heads, rows, -1).float()
        if scoring.softcap is not None:
            scores = (scores / scoring.softcap).tanh_() * scoring.softcap
        scores += self._bias(scoring.rule, q.device)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            weights = (scores - torch.logaddexp(scores.logsumexp(-1), sinks.float()[:, None])[..., None]).exp_()
        out = weights.to(values.dtype).view(len(keys), -1, keys.shape[1]) @ values
        return out.view(heads, rows, -1).transpose(0, 1)

    def _bias(self, rule: Rule, device: torch.device) -> Tensor:
        if rule not in self._hidden:
            cache = self._cache
            positions = to_device(cache.positions[: cache.size], device)
            sees = to_device(cache.sees[self._rows, : cache.size], device)
            sees = sees & rule.sees(positions[-len(self._rows) :, None], positions)
            self._hidden[rule] = torch.where(sees, 0.0, -torch.inf)
        return self._hidden[rule]


def _with_room(held: Tensor, room: int) -> Tensor:
    """Return ``[heads, room, dim]``, which begins with the ``[tokens, heads, dim]`` that are held."""
    whole = held.new_empty(held.shape[1], room, held.shape[2])
    whole[:, : len(held)] = held.transpose(0, 1)
    return whole

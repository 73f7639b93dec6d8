"""Greedy decoding in batches from compressed documentation, through the stock model's own attention."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers.cache_utils import Cache, DynamicCache

from snugpack.attach.cpu.layers import cpu_kernels
from snugpack.gist.formatter import Formatter, Prefix
from snugpack.gist.inference.cache import Compressed, cache_from, cache_of_rows, joined, states_of
from snugpack.gist.inference.grammar import Constraint, Grammars
from snugpack.gist.inference.prefill import Prefill, Request, prefills
from snugpack.plan.bins import fewest_bins
from snugpack.plan.sample import Ints

_MANY = 128  # tokens in a call, from which the CPU's kernels earn back the time to swap them in


class Decoder:
    """``limit`` is the longest sequence that the model takes, hidden tokens included."""

    def __init__(self, model: Any, formatter: Formatter, limit: int) -> None:
        self.model = model
        self.formatter = formatter
        self.limit = limit
        self._vocabulary = len(formatter.tokenizer)
        self.call_size = 384 if model.device.type == "cpu" else 2048  # tokens that are read under one dense mask
        bare = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._cache_name = "cache" if "cache" in inspect.signature(bare.forward).parameters else "past_key_values"

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.formatter.tokenizer, named=self.formatter.scheme.keep_names)

    @torch.inference_mode()
    def forward(self, tokens: Ints, positions: Ints, sees: NDArray[np.bool_], cache: Cache, at: ArrayLike) -> Tensor:
        """Logits at the places ``at`` of each row. ``sees`` is [rows, tokens, cached and new tokens].

        A full mask also replaces a sliding window's, which would count the cache's columns instead of positions.
        """
        device, dtype = self.model.device, self.model.dtype
        hidden = ~torch.from_numpy(sees).to(device)[:, None]
        with cpu_kernels(self.model) if tokens.size >= _MANY else nullcontext():
            return self.model(
                input_ids=torch.as_tensor(tokens, device=device),
                position_ids=torch.as_tensor(positions, device=device),
                attention_mask=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min),
                use_cache=True,
                logits_to_keep=torch.as_tensor(at, device=device),
                **{self._cache_name: cache},
            ).logits

    @torch.inference_mode()
    def compress(self, prefixes: Sequence[Prefix]) -> list[Compressed]:
        """Documentations are read end to end, a few in each call, and all but their gists is thrown away."""
        made = {}
        for members in fewest_bins([len(prefix.tokens) for prefix in prefixes], self.call_size):
            lengths = [len(prefixes[member].tokens) for member in members]
            tokens = np.concatenate([prefixes[member].tokens for member in members])
            positions = np.concatenate([np.arange(length) for length in lengths])
            owner, cache = np.repeat(members, lengths), DynamicCache()
            sees = np.tril(owner[:, None] == owner)
            self.forward(tokens[None], positions[None], sees[None], cache, [0])
            for member, start in zip(members, np.flatnonzero(positions == 0), strict=True):
                prefix = prefixes[member]
                kept = torch.from_numpy(start + prefix.kept)
                states = [(keys[:, kept], values[:, kept]) for keys, values in states_of(cache)]
                made[member] = Compressed(states, prefix.owners, prefix.slots, len(prefix.tokens), prefix.tools)
        return [made[member] for member in range(len(prefixes))]

    def write(
        self, requests: Sequence[Request], max_new_tokens: int | Sequence[int], constraints: Sequence[Constraint] = ()
    ) -> list[list[int]]:
        """Each request's answer, without its end token. One that does not end stops at ``max_new_tokens`` tokens."""
        return self.finish(DecodingBatch(self, requests), max_new_tokens, constraints)

    @torch.inference_mode()
    def finish(
        self, batch: "DecodingBatch", max_new_tokens: int | Sequence[int], constraints: Sequence[Constraint] = ()
    ) -> list[list[int]]:
        count = len(batch.positions)
        answers: list[list[int]] = [[] for _ in range(count)]
        room = np.minimum(max_new_tokens, self.limit - batch.positions).tolist()
        rows, writing = list(range(count)), set(range(count))
        while True:
            batch.logits[:, self._vocabulary :] = -torch.inf  # a model may have spare rows, which spell nothing
            if self.formatter.scheme.keep_names:  # under a tied head, gists begin as likely as a full stop
                batch.logits[:, self.formatter.scheme.tokens] = -torch.inf
            tokens = batch.logits.argmax(-1).tolist()
            for place, row in enumerate(rows):
                if constraints and row in writing:
                    tokens[place] = constraints[row].next_token(batch.logits[place], tokens[place])
                token = tokens[place]
                if row in writing and token != self.formatter.end:
                    answers[row].append(token)
                if token == self.formatter.end or len(answers[row]) >= room[row]:
                    writing.discard(row)
            if not writing:
                return answers
            # Dropping rows copies the cache, so finished ones ride along until they are a quarter of the batch.
            if 4 * len(writing) <= 3 * len(rows):
                places = [place for place, row in enumerate(rows) if row in writing]
                batch.keep(places)
                rows, tokens = [rows[place] for place in places], [tokens[place] for place in places]
            batch.feed(tokens)


class DecodingBatch:
    """Requests whose answers are being written. ``logits`` are those of each row's next token.

    If the requests have targets, ``losses`` holds the mean cross-entropy of each, in no particular order.
    """

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, requests: Sequence[Request]) -> None:
        self._decoder = decoder
        self._documents = [request.compressed for request in requests]
        self._windows = [document.window() for document in self._documents]
        self.positions = np.array([r.compressed.position + len(r.dialogue) for r in requests])
        lengths = np.array([len(r.compressed.owners) + len(r.dialogue) for r in requests])
        self._sees = np.arange(lengths.max()) < lengths[:, None]
        for sees, document in zip(self._sees, self._documents, strict=True):
            sees[: len(document.owners)] = document.visible(None)
        columns = np.zeros(self._sees.shape, dtype=np.int64)
        self.losses: list[float] = []
        logits: dict[int, Tensor] = {}
        parts, offset = [], 0
        for prefill in prefills(requests, decoder.call_size):
            cache = cache_from(joined([document.states for document in prefill.documents]))
            count, width = prefill.sees.shape
            last = [own[-1] - (width - count) for own in prefill.columns.values()]
            found = decoder.forward(prefill.tokens[None], prefill.positions[None], prefill.sees[None], cache, last)
            logits |= dict(zip(prefill.columns, found[0], strict=True))
            for row, own in prefill.columns.items():
                columns[row, : len(own)] = offset + own
            parts.append(states_of(cache))
            offset += width
            if requests[0].target is not None:
                self.losses += _target_losses(decoder, requests, prefill, cache, found[0])
        self.logits = torch.stack([logits[row] for row in range(len(requests))])
        states = joined(parts)
        del parts, cache
        self._cache = cache_of_rows(states, torch.from_numpy(columns))

    def feed(self, tokens: Sequence[int]) -> None:
        """Add one token to each row."""
        self._sees = np.pad(self._sees, ((0, 0), (0, 1)), constant_values=True)
        for sees, document, window, token in zip(self._sees, self._documents, self._windows, tokens, strict=True):
            before = window.open, window.tool
            if (window.read(self._decoder.formatter.spelling[token]), window.tool) != before:
                sees[: len(document.owners)] = document.visible(window.open, window.tool)
        # Only a finished row can reach the limit, and a table of learned positions ends there.
        positions = np.minimum(self.positions, self._decoder.limit - 1)
        found = self._decoder.forward(
            np.array(tokens)[:, None], positions[:, None], self._sees[:, None], self._cache, [0]
        )
        self.logits = found[:, 0]
        self.positions += 1

    @torch.inference_mode()
    def keep(self, places: list[int]) -> None:
        self._cache.batch_select_indices(torch.tensor(places))
        self._documents = [self._documents[place] for place in places]
        self._windows = [self._windows[place] for place in places]
        self.positions, self._sees, self.logits = self.positions[places], self._sees[places], self.logits[places]


def _target_losses(
    decoder: Decoder, requests: Sequence[Request], prefill: Prefill, cache: Cache, first: Tensor
) -> list[float]:
    """Read the targets of a prefill's requests in one more call. ``first`` has the logits of their first tokens."""
    width = prefill.sees.shape[1]
    targets = [np.asarray(requests[row].target) for row in prefill.columns]
    edges = np.cumsum([0, *(len(target) - 1 for target in targets)])
    positions = np.empty(edges[-1], dtype=np.int64)
    sees = np.zeros((edges[-1], width + edges[-1]), dtype=bool)
    for (row, columns), target, (start, end) in zip(prefill.columns.items(), targets, pairwise(edges), strict=True):
        compressed = requests[row].compressed
        gists, window = columns[: len(compressed.owners)], compressed.window()
        positions[start:end] = compressed.position + len(requests[row].dialogue) + np.arange(end - start)
        sees[start:end, columns] = True
        sees[start:end, width + start : width + end] = np.tri(end - start, dtype=bool)
        for place, token in enumerate(target[:-1].tolist(), start):
            sees[place, gists] = compressed.visible(window.read(decoder.formatter.spelling[token]), window.tool)
    tokens = np.concatenate([target[:-1] for target in targets])
    rest = decoder.forward(tokens[None], positions[None], sees[None], cache, np.arange(len(tokens)))[0]
    losses = [
        cross_entropy(torch.cat([head[None], tail]).float(), torch.from_numpy(target).to(head.device))
        for head, tail, target in zip(first, rest.split(np.diff(edges).tolist()), targets, strict=True)
    ]
    return torch.stack(losses).tolist()

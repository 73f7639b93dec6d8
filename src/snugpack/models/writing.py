"""A model's answers to many prompts, in batches that compute and hold each shared prefix once."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attach.attachment import attached
from snugpack.attach.attention import RunsAttachment
from snugpack.attach.cpu.layers import cpu_kernels
from snugpack.attention.kept import Kept
from snugpack.attention.stepping import SharedCache
from snugpack.devices import to_device
from snugpack.layouts.forest import ForestLayout
from snugpack.models.answering import written_tokens
from snugpack.plan.batches import Forest, build_forest
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import POSITION, TokenPath
from snugpack.probe import probe

_ROWS = 64  # answers at a time
_PROMPT_TOKENS = 3072  # in a batch, beside those of its first prompt
_LIKELIEST = 40  # tokens among which one is drawn


@dataclass(frozen=True, kw_only=True)
class Limits:
    """An answer ends at one of ``ends``, at ``most`` tokens, or once it ``is_enough``."""

    ends: Sequence[int]
    most: int
    is_enough: Callable[[Sequence[int]], bool] = lambda answer: False
    temperature: float = 0.0

    def is_reached(self, answer: Sequence[int]) -> bool:
        return answer[-1] in self.ends or len(answer) >= self.most or self.is_enough(answer)


@torch.no_grad()
def write_answers(
    model: Any, prompts: Sequence[Sequence[int]], limits: Limits, advance: Callable[[int], None] = lambda count: None
) -> list[list[int]]:
    """Return each answer with the token that ended it. A model that is no plain forest writes one at a time."""
    found = probe(model)
    layout, paths = found.layout, [TokenPath(np.array(prompt, dtype=np.int64)) for prompt in prompts]
    is_plain = type(layout) is ForestLayout and "logits_to_keep" in inspect.signature(model.forward).parameters
    obstacle = found.keeping.obstacle_for(max(map(len, paths), default=0) + limits.most)
    answers: list[list[int]] = [[] for _ in prompts]
    for batch in _batches(paths):
        if isinstance(layout, ForestLayout) and is_plain and not obstacle and layout.counts_after is None:
            written = _together(model, layout, [paths[number] for number in batch], limits)
        else:
            written = [_alone(model, prompts[number], limits) for number in batch]
        for number, answer in zip(batch, written, strict=True):
            answers[number] = answer
        advance(len(batch))
    return answers


def _batches(paths: Sequence[TokenPath]) -> Iterator[list[int]]:
    tree, batch, tokens = find_prefixes(paths), list[int](), 0
    for number, own in zip(tree.order.tolist(), (tree.lengths - tree.shared).tolist(), strict=True):
        if len(batch) == _ROWS or (batch and tokens + own > _PROMPT_TOKENS):
            yield batch
            batch, tokens = [], 0
        tokens += own if batch else 0
        batch.append(number)
    if batch:
        yield batch


def _together(model: Any, layout: ForestLayout, paths: list[TokenPath], limits: Limits) -> list[list[int]]:
    def logits_of(forest: Forest, attachment: RunsAttachment, **options: Any) -> Tensor:
        with attached(model, attachment), cpu_kernels(model) if options else nullcontext():
            return model(**layout.token_inputs(forest, model.device), **options).logits[0]

    prompts, kept = build_forest(paths), Kept()
    last = to_device(np.array([places[-1] for places in prompts.places]), model.device)
    logits = logits_of(prompts, replace(layout, keep=kept).attachment(prompts), logits_to_keep=last)
    cache, rows = SharedCache(prompts, kept, limits.most), list(range(len(paths)))
    kept.close()
    answers: list[list[int]] = [[] for _ in paths]
    while True:
        for row, token in zip(rows, _chosen(logits, limits.temperature), strict=True):
            answers[row].append(token)
        rows = [row for row in rows if not limits.is_reached(answers[row])]
        if not rows:
            return answers
        positions = np.array([[len(paths[row]) + len(answers[row]) - 1] for row in rows])
        lasts = [
            TokenPath(np.array(answers[row][-1:]), columns={POSITION: position})
            for row, position in zip(rows, positions, strict=True)
        ]
        tokens = build_forest(lasts, share=False)
        logits = logits_of(tokens, RunsAttachment(cache.step(tokens, np.array(rows))))


def _alone(model: Any, prompt: Sequence[int], limits: Limits) -> list[int]:
    def is_reached(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return ids.new_tensor([limits.is_reached(ids[0, len(prompt) :].tolist())]).bool()

    return written_tokens(model, prompt, limits.most, limits.temperature, limits.ends, stopping_criteria=[is_reached])


def _chosen(logits: Tensor, temperature: float) -> list[int]:
    if not temperature:
        return logits.argmax(-1).tolist()
    values, tokens = logits.float().topk(min(_LIKELIEST, logits.shape[1]))
    return tokens.gather(1, (values / temperature).softmax(-1).multinomial(1))[:, 0].tolist()

"""A model's outputs for each row, into the figures of ``snugpack eval``."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugpack.data.store import Store
from snugpack.errors import SnugpackError

Scored = Iterable[tuple[int, list[Tensor]]]
"""For each sample, its row and the outputs of its paths."""

_MISSES = 5  # how many are named


def text_figures(rows: Store, scored: Scored, *, pairs: bool) -> dict[str, Any]:
    """Greedy decoding writes an answer exactly if each of its tokens is the likeliest after those before it."""
    logprob = right = tokens = preferred = 0.0
    matches = []
    for index, outputs in scored:
        if pairs:
            chosen, rejected = outputs
            preferred += bool(chosen[:, 0].sum() > rejected[:, 0].sum())
            outputs = [chosen]
        answer = torch.cat(outputs)
        if len(answer):
            own_logprob, own_right = answer.double().sum(0).tolist()
            logprob, right, tokens = logprob + own_logprob, right + own_right, tokens + len(answer)
            matches.append((index, own_right == len(answer)))
    if not matches:
        raise SnugpackError(f"{rows.files[0]} has no supervised token, so there is nothing to evaluate.")
    figures = {"samples": len(matches), "loss": -logprob / tokens, "token_accuracy": right / tokens}
    return figures | ({"chosen_likelier": preferred / len(matches)} if pairs else {}) | _exact(rows, matches)


def label_figures(rows: Store, scored: Scored) -> dict[str, Any]:
    logits, labels = torch.stack([outputs[0] for _, outputs in scored]), torch.tensor(rows.extras["label"])
    if labels.is_floating_point():
        return {"samples": len(labels), "loss": functional.mse_loss(logits[:, 0], labels.flatten().float()).item()}
    matches = list(enumerate((logits.argmax(1) == labels).tolist()))
    return {"samples": len(labels), "loss": functional.cross_entropy(logits, labels).item(), **_exact(rows, matches)}


def _exact(rows: Store, matches: list[tuple[int, bool]]) -> dict[str, Any]:
    missed = [index for index, matched in matches if not matched]
    count = len(matches) - len(missed)
    first = [rows.where(index) for index in missed[:_MISSES]]
    return {"exact_matches": count, "exact_match": count / len(matches), "first_misses": first}

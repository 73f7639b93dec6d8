"""The result: the base's folder, with more tokens that it reads and never writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from snugpack.attach.model import embedding_rows
from snugpack.models.config import load_config
from snugpack.models.embeddings import grow
from snugpack.models.loading import load_weights
from snugpack.models.saving import save_whole
from snugpack.probe import probe
from snugpack.settings.model import Model

_MULTIPLE = 64  # llama.cpp's converter pads the vocabulary to this, and not the weights
_MOST_STATES = 8192
_BELOW = 20.0  # how far a new token's logit lies below the mean of the old ones'


@contextmanager
def states_at_head(model: Any) -> Iterator[list[Tensor]]:
    """Yield a list that collects some of what the head is given."""
    states: list[Tensor] = []

    def note(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        if sum(map(len, states)) < _MOST_STATES:
            rows = args[0].flatten(0, -2).float().cpu()
            states.append(rows[rows.isfinite().all(1)])  # the probe follows tokens by giving some NaN

    with model.get_output_embeddings().register_forward_pre_hook(note):
        yield states


def silencing_direction(model: Any, states: list[Tensor]) -> Tensor:
    """Return what to add to a row of the head, to lower its logit by about the same in any state.

    A model's last states have much in common, so some direction has a product near 1 with all of them. It is fitted on
    half of the states. If the others do not bear it out, nothing is added.
    """
    fitted, checked = torch.cat(states).double().chunk(2)
    products = fitted.T @ fitted
    ridge = 0.1 * products.diagonal().mean() * torch.eye(len(products), dtype=products.dtype)
    direction = torch.linalg.solve(products + ridge, fitted.sum(0))
    transform = probe(model).head.transform
    is_sound = (checked @ direction).min() > 0.25
    return (-_BELOW / (transform.scale if transform else 1) * direction * is_sound).float()


@torch.no_grad()
def save_with_tokens(settings: Model, first: int, rows: Tensor, silencing: Tensor, folder: Path) -> None:
    """``rows`` are the embeddings from the id ``first`` on. The base is read again, so no weight has been rounded."""
    model = save_whole(load_weights(settings, load_config(settings), AutoModelForCausalLM, "auto"), settings)
    old, end = embedding_rows(model), first + len(rows)
    grow(model, old if end <= old else -(-end // _MULTIPLE) * _MULTIPLE)
    head, new = model.get_output_embeddings(), [*range(first, end), *range(max(end, old), embedding_rows(model))]
    head.weight = nn.Parameter(head.weight.clone())  # a tied head would score a new token as it reads it
    for config in model.config, model.config.get_text_config():
        config.tie_word_embeddings = False
    model.get_input_embeddings().weight[first:end] = rows.to(head.weight.dtype)
    head.weight[new] = (head.weight[: min(first, old)].mean(0, dtype=torch.float32) + silencing).to(head.weight.dtype)
    if head.bias is not None:
        head.bias[new] = head.bias[: min(first, old)].min()
    generation = model.generation_config
    generation.suppress_tokens = [*(generation.suppress_tokens or ()), *new]
    model.save_pretrained(folder)

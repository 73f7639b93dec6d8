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
from snugpack.settings.model import Model

_MULTIPLE = 64  # llama.cpp's converter pads the vocabulary to this, and not the weights
_RAREST = 64  # old tokens whose mean scores a new one


@contextmanager
def highest_logits(model: Any) -> Iterator[Tensor]:
    """Yield a tensor that follows how near each token has come to being the likeliest."""
    head = model.get_output_embeddings()
    highest = torch.full([len(head.weight)], -torch.inf, device=head.weight.device)

    def note(head: nn.Module, args: Any, logits: Tensor) -> None:
        behind = (logits - logits.amax(-1, keepdim=True)).detach().flatten(0, -2)
        behind = behind.nan_to_num(nan=-torch.inf)  # the probe follows tokens by giving some NaN
        torch.maximum(highest, behind.amax(0).float(), out=highest)

    with head.register_forward_hook(note):
        yield highest


@torch.no_grad()
def save_with_tokens(settings: Model, first: int, rows: Tensor, highest: Tensor, folder: Path) -> None:
    """``rows`` are the embeddings from the id ``first`` on. The base is read again, so no weight has been rounded.

    In the head, a new token gets the mean row of the tokens whose ``highest`` logits are lowest. Its logit is then
    their mean in every state. A fitted direction would lower it further in the states seen, but raise it in others.
    """
    model = save_whole(load_weights(settings, load_config(settings), AutoModelForCausalLM, "auto"), settings)
    old, end = embedding_rows(model), first + len(rows)
    grow(model, old if end <= old else -(-end // _MULTIPLE) * _MULTIPLE)
    head, new = model.get_output_embeddings(), [*range(first, end), *range(max(end, old), embedding_rows(model))]
    head.weight = nn.Parameter(head.weight.clone())  # a tied head would score a new token as it reads it
    for config in model.config, model.config.get_text_config():
        config.tie_word_embeddings = False
    model.get_input_embeddings().weight[first:end] = rows.to(head.weight.dtype)
    rarest = highest[:first].argsort(stable=True)[:_RAREST].cpu()
    for values in head.parameters():
        values[new] = values[rarest].mean(0, dtype=torch.float32).to(values.dtype)
    generation = model.generation_config
    generation.suppress_tokens = [*(generation.suppress_tokens or ()), *new]
    model.save_pretrained(folder)

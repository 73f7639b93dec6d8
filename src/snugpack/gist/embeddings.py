"""Rows for the gist tokens in a model's input and output embeddings."""

from functools import partial
from typing import Any

import torch

from snugpack.attention.call import embedding_rows
from snugpack.gist.scheme import Scheme
from snugpack.models import add_lora
from snugpack.settings.model import Lora


@torch.no_grad()
def add_rows(model: Any, scheme: Scheme) -> None:
    """Start each new row at the mean of the old tokens' rows. Some models already have spare rows there."""
    from peft.utils.integrations import gather_params_ctx  # does nothing unless ZeRO-3 has sharded the weights

    old, size = min(scheme.tokens), max(scheme.tokens) + 1
    if size > (rows := embedding_rows(model)):
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in _layers(model):
        with gather_params_ctx(weight := layer.weight):
            weight[scheme.tokens] = weight[: min(old, rows)].mean(0, dtype=torch.float32).to(weight.dtype)


def with_lora(model: Any, lora: Lora, scheme: Scheme) -> Any:
    """The new rows train too. They are part of the adapter, so PEFT need not save whole embeddings with it."""
    layers = _layers(model)
    rows = {name: scheme.tokens for name, module in model.named_modules() if module in layers}
    model = add_lora(model, lora, trainable_token_indices=rows)
    if hasattr(model, "peft_config"):
        model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=False)
    return model


def _layers(model: Any) -> list[Any]:
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    return [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]

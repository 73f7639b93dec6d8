"""Rows for the gist tokens in a model's input and output embeddings."""

from typing import Any

import torch

from snugpack.attach.model import embedding_rows
from snugpack.gist.scheme import Scheme


@torch.no_grad()
def add_rows(model: Any, scheme: Scheme, tokenizer: Any) -> None:
    """Start each new row at the mean of the old tokens' rows. Some models already have spare rows there.

    With names, a gist is read as a full stop at first: a pretrained model already sums up a sentence there.
    """
    from peft.utils.integrations import gather_params_ctx  # does nothing unless ZeRO-3 has sharded the weights

    old, size = min(scheme.tokens), max(scheme.tokens) + 1
    if size > (rows := embedding_rows(model)):
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in _layers(model):
        with gather_params_ctx(weight := layer.weight):
            weight[scheme.tokens] = weight[: min(old, rows)].mean(0, dtype=torch.float32).to(weight.dtype)
            if scheme.keep_names and layer is model.get_input_embeddings():
                stop = tokenizer.encode("a.", add_special_tokens=False)[-1]
                weight[[scheme.slot_gist, scheme.value_gist]] = weight[stop].clone()


def lora_options(model: Any, scheme: Scheme) -> dict[str, Any]:
    """The new rows train too, as part of the adapter."""
    layers = _layers(model)
    return {"trainable_token_indices": {name: scheme.tokens for name, one in model.named_modules() if one in layers}}


def _layers(model: Any) -> list[Any]:
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    return [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]

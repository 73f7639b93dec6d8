"""Embedding rows for tokens that a model lacks or never learnt."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from snugpack.attach.model import embedding_rows
from snugpack.errors import SnugpackError
from snugpack.settings.model import Lora

# Of the usual distance from a row to the mean. In SmolLM2 and GPT-2, tokens that pretraining never saw lie within 0.07
# of one another, and SmolLM2-Instruct's chat tokens lie 0.16 or more from any other.
_ALIKE = 0.1
_CHUNK = 8192  # rows held in float32 at once


@torch.no_grad()
def grow(model: Any, size: int) -> list[int]:
    """Give the model at least ``size`` rows, the new ones at the mean of the old. Returns their ids."""
    from peft.utils.integrations import gather_params_ctx  # does nothing unless ZeRO-3 has sharded the weights

    if size <= (old := embedding_rows(model)):
        return []
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        with gather_params_ctx(weight := layer.weight):
            weight[old:] = weight[:old].mean(0, dtype=torch.float32).to(weight.dtype)
    return list(range(old, size))


@torch.no_grad()
def unlearnt(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those of ``tokens`` that a frozen head cannot prefer, since their row is all but another's or the mean.

    Pretraining pushes the rows of all tokens that it never sees the same way, and a resize starts them at the mean.
    """
    from peft.utils.integrations import gather_params_ctx

    if not tokens:
        return []
    head = model.get_output_embeddings()
    with gather_params_ctx(list(head.parameters()), modifier_rank=None):
        alike = (_nearest_row(head.weight, tokens) < _ALIKE).tolist()
    found = [token for token, is_alike in zip(tokens, alike, strict=True) if is_alike]
    return broadcast_object_list([found])[0]  # under FSDP, only the first process has read the weights


def _nearest_row(weight: Tensor, tokens: Sequence[int]) -> Tensor:
    """Each token's distance to the nearest other row or to the mean, in units of the median distance to the mean."""
    mean, ids = weight.mean(0, dtype=torch.float32), torch.tensor(tokens, device=weight.device)
    own, spreads = weight[ids] - mean, []
    nearest = own.norm(dim=1)
    for start in range(0, len(weight), _CHUNK):
        rows = weight[start : start + _CHUNK] - mean
        itself = ids[:, None] == torch.arange(start, start + len(rows), device=weight.device)
        nearest = nearest.minimum(torch.cdist(own, rows).masked_fill(itself, torch.inf).amin(1))
        spreads.append(rows.norm(dim=1))
    return nearest / torch.cat(spreads).median()


def named_tokens(names: Sequence[str], tokenizer: Any) -> list[int]:
    known = {} if tokenizer is None else tokenizer.get_vocab()
    unknown = [name for name in names if name not in known]
    if unknown:
        raise SnugpackError(f"model.lora.tokens: the model's tokenizer has no token {unknown[0]}.")
    return [known[name] for name in names]


def trainable_rows(model: Any, lora: Lora, tokens: list[int]) -> dict[str, list[int]]:
    """PEFT's ``trainable_token_indices``. A layer that is a target, or trains whole, needs none and can take none."""
    names = {layer: name for name, layer in model.named_modules()}
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    own = (*(lora.targets or ()), *(lora.modules_to_save or ()))
    layers = [layer for layer in (inputs, head) if layer is not None and not names[layer].endswith(own)]
    if head is not None and head.weight is inputs.weight:  # PEFT gives the input's rows to a tied head as well
        layers = layers[:1] if head in layers else []
    return {names[layer]: tokens for layer in layers if tokens}


def spelt_tokens(tokens: Sequence[int], tokenizer: Any) -> str:
    names = [str(token) if tokenizer is None else tokenizer.convert_ids_to_tokens(token) for token in tokens[:5]]
    return ", ".join(map(str, names)) + (f" and {len(tokens) - 5:,} more" if len(tokens) > 5 else "")

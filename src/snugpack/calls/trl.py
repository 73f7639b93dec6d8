"""All that ``packed`` knows of TRL's trainers. If they change, it shares less, and is still exact."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from snugpack.private.trainer import generated_batches

_PARTS = {"input_ids": ("prompt_ids", "completion_ids"), "attention_mask": ("prompt_mask", "completion_mask")}


def with_joined_rows(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Online trainers keep prompts and completions apart, and join them for the model."""
    joined = {}
    for name, parts in _PARTS.items():
        tensors = [batch[part] for part in parts if isinstance(batch.get(part), Tensor) and batch[part].ndim == 2]
        if len(tensors) == len(parts) and len(tensors[0]) == len(tensors[1]):
            joined[name] = torch.cat(tensors, dim=1)
    return {**joined, **batch}


def idle_rows(batch: Mapping[str, Any]) -> Tensor | None:
    """Mark the rows without an advantage. Those have no gradient, unless a reference model pulls at them."""
    advantages = batch.get("advantages")
    if not isinstance(advantages, Tensor) or not advantages.ndim or "ref_per_token_logps" in batch:
        return None
    return ~advantages.reshape(len(advantages), -1).any(1)


def generated_from(trainer: transformers.Trainer, micro_batch: Any) -> list[Any]:
    """Return a generated micro-batch and those that follow it, or none if the trainer has not generated this one."""
    batches = generated_batches(trainer)
    return next((batches[place:] for place, one in enumerate(batches) if one is micro_batch), [])


def scored_rows(*args: Any, **kwargs: Any) -> tuple[dict[str, Any], int | None]:
    """From the arguments of a trainer's scoring method, return the whole batch and the rows in one call."""
    names = ("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size")
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given.get(name) for name in _PARTS}, given.get("batch_size")


def has_chunked_head(model_arguments: Mapping[str, Any]) -> bool:
    """Whether a call of the whole model makes its logits a few at a time."""
    return bool(model_arguments.get("fused_lm_head"))

"""What a data set's tokens say about a run's mode, order and step size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import TrainingArguments

from snugpack.objective import Objective, TokenObjective
from snugpack.plan.advice import data_advice
from snugpack.plan.sample import TokenPath
from snugpack.trainer.order import step_size


def advice_on(dataset: Any, objective: Objective, args: TrainingArguments) -> list[str]:
    """Rows are read as they are stored, since a collator may draw random numbers."""
    if not isinstance(objective, TokenObjective) or not objective.loss.causal or not hasattr(dataset, "__len__"):
        return []
    with torch.random.fork_rng([]):
        return data_advice(
            getattr(dataset, "paths", None) or (lambda index: [_tokens(dataset[index])]),
            len(dataset) if hasattr(dataset, "__getitem__") else 0,
            objective.packing,
            size=step_size(args),
            processes=args.world_size,
            sequential=args.train_sampling_strategy == "sequential",
        )


def _tokens(row: Any) -> TokenPath:
    """Empty for a row whose ids do not tell what it shares."""
    if not isinstance(row, Mapping) or row.get("pixel_values") is not None:
        return TokenPath.causal([])
    ids, mask = (row.get(name, ()) for name in ("input_ids", "attention_mask"))
    ids, mask = (np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x) for x in (ids, mask))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        return TokenPath.causal([])
    return TokenPath.causal(ids[mask != 0] if mask.shape == ids.shape else ids)

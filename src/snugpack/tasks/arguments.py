"""``TrainingArguments`` for a recipe."""

import os
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.models import best_precision
from snugpack.settings.recipe import Recipe

# Liger's fused losses would replace the model's forward, and logits are already computed in chunks.
LIGER_LAYERS = {"fused_linear_cross_entropy": False, "cross_entropy": False}


def training_arguments(recipe: Recipe, defaults: dict[str, Any]) -> TrainingArguments:
    """The user's ``training.*`` over the task's ``defaults`` over ours."""
    given = recipe.training
    values: dict[str, Any] = {"logging_steps": 1, "report_to": "none", "dataloader_pin_memory": False}
    if not given.keys() & {"bf16", "fp16"} and not given.get("use_cpu"):
        values |= best_precision()
    if recipe.model.uses_lora:
        values["learning_rate"] = 2e-4
    on_cuda = torch.cuda.is_available() and not given.get("use_cpu")
    if (
        on_cuda
        and find_spec("liger_kernel")
        and recipe.task in ("sft", "dpo", "gist")
        and not given.get("torch_compile")
    ):
        values |= {"use_liger_kernel": True, "liger_kernel_config": LIGER_LAYERS}
    if "WORLD_SIZE" in os.environ and not torch.cuda.is_available() and "deepspeed" not in given:
        values["use_cpu"] = True  # without it, each CPU process would train alone
    if recipe.wandb.run:
        values["run_name"] = recipe.wandb.run
    values |= defaults | given
    if "eval_steps" in given:
        values.setdefault("eval_strategy", "steps")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`?gradient_checkpointing")  # the one name that every version has
            args = TrainingArguments(**values)
    except (ValueError, TypeError, ImportError) as error:
        raise SnugpackError(f"training: {' '.join(str(error).split())}") from None
    for name in "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps":
        if getattr(args, name) < 1:
            raise SnugpackError(f"training.{name}={getattr(args, name)} must be 1 or more.")
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0) or args.learning_rate < 0:
        raise SnugpackError("training.max_steps or num_train_epochs must be above 0, and learning_rate not below it.")
    return args

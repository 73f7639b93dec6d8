"""``TrainingArguments`` for a recipe."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments, get_scheduler

from snugpack.errors import SnugpackError
from snugpack.models import best_precision
from snugpack.models.liger import LIGER_LAYERS, has_liger
from snugpack.notices import logger, say_once
from snugpack.settings.recipe import Recipe
from snugpack.settings.yaml_values import QUOTES_ADVICE

_HALVES = ("bf16", "fp16")


def wants_cpu(recipe: Recipe) -> bool:
    """Whether that is asked for by ``training.use_cpu``, or by ``accelerate launch --cpu``."""
    return bool(recipe.training.get("use_cpu") or parse_flag_from_env("ACCELERATE_USE_CPU"))


def training_arguments(recipe: Recipe, defaults: dict[str, Any], *, liger: bool = False) -> TrainingArguments:
    """Put the user's ``training.*`` over the task's ``defaults`` over ours. ``liger`` allows Liger by default."""
    given = recipe.training
    values: dict[str, Any] = {"logging_steps": 1, "report_to": "none", "dataloader_pin_memory": False}
    on_cuda = torch.cuda.is_available() and not wants_cpu(recipe)
    precision = _mixed_precision(given, on_cuda)
    if precision in _HALVES and on_cuda:
        values[precision] = True
    if recipe.model.uses_lora:
        values["learning_rate"] = 2e-4
    takes_liger = on_cuda and liger and not given.get("torch_compile")
    if given.get("use_liger_kernel") or (takes_liger and "use_liger_kernel" not in given and has_liger()):
        values |= {"use_liger_kernel": True, "liger_kernel_config": LIGER_LAYERS}
    if "WORLD_SIZE" in os.environ and not torch.cuda.is_available() and "deepspeed" not in given:
        values["use_cpu"] = True  # without it, each CPU process would train alone
    if given.get("bf16") and not on_cuda and not torch.accelerator.is_available():
        values["use_cpu"] = True  # without it, transformers refuses bfloat16
    if recipe.wandb.run:
        values["run_name"] = recipe.wandb.run
    values |= defaults | given
    if values.get("use_liger_kernel") and isinstance(given.get("liger_kernel_config"), dict):
        values["liger_kernel_config"] = LIGER_LAYERS | given["liger_kernel_config"]
    values.pop("resume_from_checkpoint", None)  # ``snugpack train`` sets it to the checkpoint that it finds, if any
    for name in "push_to_hub", "hub_token":  # it uploads by itself, and the trainer would save the token
        values.pop(name, None)
    if given.get("eval_steps"):
        values.setdefault("eval_strategy", "steps")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`?gradient_checkpointing")  # the one name that every version has
            args = TrainingArguments(**values)
    except (ValueError, TypeError, ImportError) as error:
        raise SnugpackError(f"training: {' '.join(str(error).split())}") from None
    if args.mixed_precision != precision and not (args.bf16 or args.fp16):
        args.mixed_precision = precision  # it has read the launcher's
    for name in "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps":
        if getattr(args, name) < 1:
            raise SnugpackError(f"training.{name}={getattr(args, name)} must be 1 or more.")
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0) or args.learning_rate < 0:
        raise SnugpackError("training.max_steps or num_train_epochs must be above 0, and learning_rate not below it.")
    for name in "seed", "data_seed":
        if not 0 <= (getattr(args, name) or 0) < 2**32:
            raise SnugpackError(f"training.{name}={getattr(args, name)} must be 0 or more and below 2**32.")
    if given.keys() & {"lr_scheduler_type", "lr_scheduler_kwargs"}:
        _try_schedule(args)
    return args


def _try_schedule(args: TrainingArguments) -> None:
    """The stock trainer would find a fault in these only after the model has been loaded."""
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        with warnings.catch_warnings(action="ignore"):
            get_scheduler(args.lr_scheduler_type, optimiser, 0, 10**9, dict(args.lr_scheduler_kwargs or {}))
    except (ValueError, TypeError, ZeroDivisionError) as error:
        advice = f" {QUOTES_ADVICE}" if "'str'" in str(error) else ""
        raise SnugpackError(f"training.lr_scheduler_type and lr_scheduler_kwargs: {error}.{advice}") from None


def _mixed_precision(given: Mapping[str, Any], on_cuda: bool) -> str:
    """Return the recipe's; or else that of ``accelerate launch``; or else the best that the card has."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if given.keys() & set(_HALVES):
        kept = launched if launched in _HALVES and launched not in given else "no"
        chosen = next((name for name in _HALVES if given.get(name)), kept)
        if launched not in (None, "no", chosen):  # "no" is also what it says when it is given nothing
            say_once(f"training.bf16 and fp16 override accelerate's mixed_precision={launched}: this run has {chosen}.")
        return chosen
    if launched is None:
        return best_precision(torch.device("cuda" if on_cuda else "cpu"))
    if launched not in ("no", *_HALVES):
        raise SnugpackError(
            f"snugpack does not train in accelerate's mixed_precision={launched}. Use bf16, fp16 or no."
        )
    if launched == "fp16" and not on_cuda:
        say_once("accelerate's mixed_precision=fp16 needs an NVIDIA card, so this run is in float32.")
        return "no"
    if launched == "no" and on_cuda:
        logger.info("accelerate's mixed_precision is no, so this run is in float32. bf16 or fp16 would be faster.")
    return launched

"""What a run is about to do, as ``snugpack plan`` and ``snugpack train`` both say it."""

import math
import shutil
import subprocess
from typing import Any

import torch
from transformers import TrainingArguments

from snugpack import models
from snugpack.data.samples import Splits
from snugpack.notices import say_once
from snugpack.settings.recipe import Recipe
from snugpack.trainer.order import step_size

_SECONDS_TO_LIST_CARDS = 5


def overview(recipe: Recipe, args: TrainingArguments, steps: int, trained: int | None) -> dict[str, Any]:
    """``steps`` are the whole run's, and ``trained`` counts parameters."""
    _warn_of_idle_card(recipe, args)
    device = args.device.type
    if device == "cuda":
        device += f" ({torch.cuda.get_device_name(args.device)})"
    precision = str(models.compute_dtype(args)).removeprefix("torch.")
    if args.world_size > 1:
        device += f", {args.world_size} processes"
    if recipe.model.quantize:
        precision += ", with 4-bit frozen weights"
    shown = {
        "device": device,
        "precision": precision,
        "learning_rate": args.learning_rate,
        "step_size": step_size(args),
        "epochs": args.num_train_epochs if args.max_steps < 0 else None,
        "total_steps": steps,
        "trained_parameters": trained,
    }
    return {name: value for name, value in shown.items() if value is not None}


def total_steps(args: TrainingArguments, per_epoch: int) -> int:
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)


def data_overview(data: Splits) -> dict[str, Any]:
    found = {name: getattr(data.facts, name) for name in ("format", "form", "pictures", "skipped_rows")}
    return {name: value for name, value in (found | {"sources": data.sources}).items() if value}


def _warn_of_idle_card(recipe: Recipe, args: TrainingArguments) -> None:
    cpu_build = not (torch.version.cuda or torch.version.hip)
    if cpu_build and args.device.type == "cpu" and not recipe.training.get("use_cpu") and _has_nvidia_card():
        say_once(
            f"Warning: this machine has an NVIDIA card, but PyTorch {torch.__version__} is a CPU build, so the card "
            "stays idle. Install a CUDA build (pytorch.org has the command), or set training.use_cpu=true."
        )


def _has_nvidia_card() -> bool:
    """The driver's own tool fails where it finds no card."""
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return False
    try:
        return subprocess.run([tool, "-L"], capture_output=True, timeout=_SECONDS_TO_LIST_CARDS).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False

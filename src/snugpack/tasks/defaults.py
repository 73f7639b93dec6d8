"""The rate and the epochs of ``task=sft``, fitted to the data. ``benchmarks/defaults.py`` is their experiment."""

import math
from pathlib import Path

import torch
from transformers import TrainingArguments

from snugpack import models
from snugpack.files import read_json
from snugpack.settings.recipe import Recipe
from snugpack.trainer.order import step_size

_LEAST_STEPS, _MOST_EPOCHS = 60, 10
_LORA_RATE, _FULL_RATE = 1e-3, 3e-4  # for a small file and a narrow model
_SMALL_FILE, _NARROW = 1000, 576  # samples; the hidden size of the model that the experiment trains


def fit_defaults(recipe: Recipe, args: TrainingArguments, rows: int) -> None:
    """Raise the rate and the epochs in ``args`` for a small file, where the user has not given them."""
    if args.resume_from_checkpoint:
        rate, epochs = _begun_with(Path(args.resume_from_checkpoint), args)
    elif args.max_steps > 0:  # the user has set the run's course, whatever the data
        return
    else:
        steps = max(1, rows // step_size(args) if args.dataloader_drop_last else math.ceil(rows / step_size(args)))
        rate, epochs = max(args.learning_rate, _rate(recipe, rows)), min(_MOST_EPOCHS, math.ceil(_LEAST_STEPS / steps))
    if "learning_rate" not in recipe.training:
        args.learning_rate = rate
    if "num_train_epochs" not in recipe.training:
        args.num_train_epochs = max(args.num_train_epochs, epochs)


def _rate(recipe: Recipe, rows: int) -> float:
    """Under Adam, a step changes a layer's output in proportion to its width. A long run needs less from each step."""
    width = getattr(models.load_config(recipe.model).get_text_config(), "hidden_size", math.inf)
    top = _LORA_RATE if recipe.model.uses_lora else _FULL_RATE
    return float(f"{top * min(1, _NARROW / width) * min(1, math.sqrt(_SMALL_FILE / rows)):.1e}")


def _begun_with(checkpoint: Path, args: TrainingArguments) -> tuple[float, int]:
    path = checkpoint / "scheduler.pt"
    schedule = torch.load(path, weights_only=True) if path.exists() else {}
    rate = schedule.get("base_lrs", [args.learning_rate])[0]
    return rate, read_json(checkpoint / "trainer_state.json")["num_train_epochs"]

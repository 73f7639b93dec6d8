"""The rate and the epochs of ``task=sft``, fitted to the data. ``benchmarks/defaults.py`` is their experiment."""

import math
from pathlib import Path

from transformers import TrainingArguments

from snugpack import models
from snugpack.models.adapter_files import adapter_config
from snugpack.models.source import given_name
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.trainer.order import step_size

_LEAST_STEPS, _MOST_EPOCHS = 60, 10
_LORA_RATE, _FULL_RATE = 1e-3, 3e-4
_SAMPLES, _WIDTH, _ALPHA = 500, 576, 32  # those rates hold up to this file, hidden size and LoRA


def fit_defaults(recipe: Recipe, args: TrainingArguments, samples: int) -> None:
    """Raise the rate and the epochs in ``args`` for a small file, where the user has not given them."""
    if args.resume_from_checkpoint or args.max_steps > 0:  # the run's course is set, whatever the data
        return
    if "learning_rate" not in recipe.training:
        args.learning_rate = max(args.learning_rate, _rate(recipe.model, samples))
    if "num_train_epochs" not in recipe.training:
        epochs = math.ceil(_LEAST_STEPS / math.ceil(samples / step_size(args)))
        args.num_train_epochs = max(args.num_train_epochs, min(_MOST_EPOCHS, epochs))


def _rate(model: Model, samples: int) -> float:
    """Under Adam, a step moves a layer's output in proportion to its width and its LoRA's alpha.

    A long run needs less from each step.
    """
    width = getattr(models.load_config(model).get_text_config(), "hidden_size", math.inf)
    top = _LORA_RATE * _ALPHA / max(_ALPHA, _alpha(model)) if model.uses_lora else _FULL_RATE
    return float(f"{top * min(1, _WIDTH / width) * min(1, math.sqrt(_SAMPLES / samples)):.1e}")


def _alpha(model: Model) -> float:
    """For rsLoRA, the alpha that would give a plain LoRA the same scale."""
    rank, alpha, stabilised = model.lora.rank, model.lora.alpha, model.lora.use_rslora
    if model.is_adapter:
        saved = adapter_config(Path(given_name(model)))
        rank, alpha, stabilised = saved.get("r", 1), saved.get("lora_alpha"), saved.get("use_rslora", False)
    return (2 * rank if alpha is None else alpha) * (math.sqrt(rank) if stabilised else 1)

"""``task=sft``: learn to continue text."""

import math
from itertools import islice
from pathlib import Path

from transformers import TrainingArguments

from snugpack import models
from snugpack.data import store
from snugpack.data.samples import Splits
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.models.adapter_files import adapter_config
from snugpack.models.source import given_name
from snugpack.notices import logger
from snugpack.report.page import Preview
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.text import CausalTask
from snugpack.trainer.order import step_size

_STREAM_PREVIEW = 10_000  # rows
_LENGTH = {"num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"}
_LEAST_STEPS, _LEAST_STEP_SIZE, _MOST_EPOCHS = 60, 2, 10
_LORA_RATE, _FULL_RATE = 1e-3, 1.5e-4
_SAMPLES, _WIDTH, _ALPHA = 500, 576, 32  # those rates hold up to this file, hidden size and LoRA


class SftTask(CausalTask):
    def loss(self) -> CrossEntropy:
        return CrossEntropy()

    def read_data(self) -> Splits:
        data, args = super().read_data(), self.args
        if self.recipe.data.streaming:
            return data
        fit_defaults(self.recipe, args, len(data.train))
        if "packs" in data.facts.format:
            from snugpack.plan.packs import advice  # whose package takes a second to load

            betas = (args.adam_beta1, args.adam_beta2)
            logger.info(advice(data.train.totals()["samples"], len(data.train), step_size(args), betas))
        return data

    def preview(self) -> Preview:
        if not self.recipe.data.streaming:
            return super().preview()
        logger.info(f"The data is a stream, so this plan covers at most its first {_STREAM_PREVIEW:,} rows.")
        reading = self.reading(self.opened.data)
        with store.temporary(islice(reading.records(), _STREAM_PREVIEW), reading.facts, reading.files) as rows:
            self.data, self.args.train_sampling_strategy = Splits(rows), "sequential"
            return super().preview()


def fit_defaults(recipe: Recipe, args: TrainingArguments, samples: int) -> None:
    """Give a small file a higher rate and more steps in ``args``, as far as the user has left those open.

    ``benchmarks/defaults.py`` is the experiment behind this.
    """
    if args.resume_from_checkpoint or args.max_steps > 0:  # the run's course is set, whatever the data
        return
    if "learning_rate" not in recipe.training:
        args.learning_rate = max(args.learning_rate, _rate(recipe.model, samples))
    if recipe.training.keys() & _LENGTH:
        return

    def too_short() -> bool:
        return args.num_train_epochs * math.ceil(samples / step_size(args)) < _LEAST_STEPS

    # Smaller steps come first: more epochs cost more, and teach the rows by heart.
    while too_short() and step_size(args) > _LEAST_STEP_SIZE and args.per_device_train_batch_size > 1:
        args.per_device_train_batch_size //= 2
    while too_short() and args.num_train_epochs < _MOST_EPOCHS:
        args.num_train_epochs += 1


def _rate(model: Model, samples: int) -> float:
    """Under Adam, a step moves a layer's output in proportion to its width and its LoRA's alpha.

    A long run needs less from each step.
    """
    width = getattr(models.load_config(model).get_text_config(), "hidden_size", math.inf)
    top = _LORA_RATE * _ALPHA / max(_ALPHA, _alpha(model)) if model.uses_lora else _FULL_RATE
    return float(f"{top * min(1, _WIDTH / width) * min(1, math.sqrt(_SAMPLES / samples)):.1e}")


def _alpha(model: Model) -> float:
    """For rsLoRA, return the alpha that would give a plain LoRA the same scale."""
    rank, alpha, stabilised = model.lora.rank, model.lora.alpha, model.lora.use_rslora
    if model.is_adapter:
        saved = adapter_config(Path(given_name(model)))
        rank, alpha, stabilised = saved.get("r", 1), saved.get("lora_alpha"), saved.get("use_rslora", False)
    return (2 * rank if alpha is None else alpha) * (math.sqrt(rank) if stabilised else 1)

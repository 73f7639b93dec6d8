"""``task=sft``: learn to continue text."""

from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack import models
from snugpack.data import store
from snugpack.data.text import Stream, open_reading
from snugpack.errors import logger
from snugpack.objectives.text import TextObjective
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.folder import whole_files
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import text_preview
from snugpack.tasks.text import Text, load_text, text_settings
from snugpack.trainer import Trainer
from snugpack.trainer.feed import step_size

_STREAM_PREVIEW = 10_000  # rows


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    if not recipe.data.streaming:
        return text_preview(recipe, args, load_text(recipe, args), TextObjective)
    logger.info(f"The data is a stream, so this plan covers at most its first {_STREAM_PREVIEW:,} rows.")
    tokenizer, encoder, data = text_settings(recipe)
    reading = open_reading(data, encoder)
    with store.temporary(islice(reading.records(), _STREAM_PREVIEW), reading.facts, reading.files) as rows:
        in_order = replace(args, train_sampling_strategy="sequential")
        return text_preview(recipe, in_order, Text(tokenizer, rows, None, rows.facts), TextObjective)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    text = load_text(recipe, args)
    objective = TextObjective(recipe.packing)
    if "packs" in text.facts["format"] and not recipe.data.streaming:
        from snugpack.plan.packs import advice

        betas = (args.adam_beta1, args.adam_beta2)
        logger.info(advice(text.train.totals()["samples"], len(text.train), step_size(args), betas))
    return text_job(recipe, args, text, objective)


def text_job(recipe: Recipe, args: TrainingArguments, text: Text, objective: TextObjective) -> Job:
    for rows in filter(None, (text.train, text.eval)):
        objective.extent(rows, args.device.type).check(recipe.packing.budget, objective.unit)
    base = models.load_base(recipe.model, args)
    models.keep_unnamed_base(base, recipe.model, args)
    return Job(
        model=models.add_lora(base, recipe.model.lora),
        objective=objective,
        train=text.train,
        eval=text.eval,
        tokenizer=text.tokenizer,
        finish=partial(_finish, recipe, text, objective),
    )


def _finish(recipe: Recipe, text: Text, objective: TextObjective, trainer: Trainer, folder: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {"packed": not objective.padded}
    if isinstance(text.train, Stream):
        text.train.reading.report()
    return figures | save_merged(recipe.model, trainer, folder)


def save_merged(settings: Model, trainer: Trainer, folder: Path, **loading: Any) -> dict[str, Any]:
    """With ``model.lora.merge``, also save the adapter in ``folder`` merged into its base."""
    if not settings.lora.merge:
        return {}
    with whole_files(folder) as staging:
        if trainer.args.should_save:
            models.merged_model(settings, folder, **loading).save_pretrained(staging / "merged")
            if trainer.processing_class is not None:
                trainer.processing_class.save_pretrained(staging / "merged")
    return {"merged": str(folder / "merged")}

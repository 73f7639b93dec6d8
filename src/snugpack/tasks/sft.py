"""``task=sft``: learn to continue text."""

from dataclasses import replace
from itertools import islice
from typing import Any

from transformers import TrainingArguments

from snugpack.data import store
from snugpack.data.causal_reading import CausalReading
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.notices import logger
from snugpack.objective import TokenObjective
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets, causal_datasets, open_model
from snugpack.tasks.defaults import fit_defaults
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import token_preview
from snugpack.tasks.token_job import token_job
from snugpack.trainer.order import step_size

_STREAM_PREVIEW = 10_000  # rows


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    objective = TokenObjective(CrossEntropy(), recipe.packing)
    if not recipe.data.streaming:
        sets = causal_datasets(recipe, args)
        fit_defaults(recipe, args, len(sets.train))
        return token_preview(recipe, args, sets, objective)
    logger.info(f"The data is a stream, so this plan covers at most its first {_STREAM_PREVIEW:,} rows.")
    _, tokenizer, data = open_model(recipe)
    reading = CausalReading(data, tokenizer)
    with store.temporary(islice(reading.records(), _STREAM_PREVIEW), reading.facts, reading.files) as rows:
        in_order = replace(args, train_sampling_strategy="sequential")
        return token_preview(recipe, in_order, Datasets(tokenizer.stock, rows, None, rows.facts), objective)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    sets = causal_datasets(recipe, args)
    if not recipe.data.streaming:
        fit_defaults(recipe, args, len(sets.train))
    if "packs" in sets.facts["format"] and not recipe.data.streaming:
        from snugpack.plan.packs import advice

        betas = (args.adam_beta1, args.adam_beta2)
        logger.info(advice(sets.train.totals()["samples"], len(sets.train), step_size(args), betas))
    return token_job(recipe, args, sets, TokenObjective(CrossEntropy(), recipe.packing, processor=sets.processor))

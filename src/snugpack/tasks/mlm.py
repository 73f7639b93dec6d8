"""``task=mlm``: learn to fill in masked tokens."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForMaskedLM, TrainingArguments

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.objectives.mlm import MlmObjective
from snugpack.plan.masking import Masking
from snugpack.settings.recipe import Recipe
from snugpack.tasks.encoder import as_text, check_budget, open_encoder, read_passages
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import text_preview
from snugpack.tasks.sft import save_merged
from snugpack.tasks.text import Text
from snugpack.trainer import Trainer


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    text = _load(recipe, args)
    return text_preview(recipe, args, text, partial(MlmObjective, masking=text.train.masking))


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    text = _load(recipe, args)
    objective = MlmObjective(recipe.packing, masking=text.train.masking)
    check_budget(text, objective, args)
    base = models.load_base(recipe.model, args, auto=AutoModelForMaskedLM)
    models.keep_unnamed_base(base, recipe.model, args)
    model = models.add_lora(base, recipe.model.lora)
    objective.refuse_inputs_of(model)

    def finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
        return {"packed": not objective.padded, **save_merged(recipe.model, trainer, folder, auto=AutoModelForMaskedLM)}

    return Job(
        model=model, objective=objective, train=text.train, eval=text.eval, tokenizer=text.tokenizer, finish=finish
    )


def _load(recipe: Recipe, args: TrainingArguments) -> Text:
    config, tokenizer = open_encoder(recipe)
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise SnugpackError(f"task=mlm needs a tokenizer with a mask token, and {recipe.model.name} has none.")
    ids = np.arange(config.vocab_size)
    ordinary = (ids < len(tokenizer)) & ~np.isin(ids, tokenizer.all_special_ids)
    masking = Masking(
        probability=recipe.mlm.probability, mask_id=tokenizer.mask_token_id, ordinary=ordinary, seed=args.seed
    )
    sets = read_passages(recipe, config, tokenizer, labelled=False)
    for rows in sets:
        rows.masking = masking
    return as_text(recipe, args, tokenizer, sets)

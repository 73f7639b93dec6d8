"""The model that a command works on after training, and the form in which it was taught."""

from dataclasses import replace
from typing import Any

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import PROMPT_STYLE
from snugpack.tasks.folder import trained_weights


def with_trained_model(recipe: Recipe, *, named: bool) -> Recipe:
    """The recipe with what its run has made as the model, unless the command line has ``named`` another."""
    if not (name := recipe.model.name if named else trained_weights(recipe)):
        return recipe
    return replace(recipe, model=replace(recipe.model, name=str(name), init="pretrained"))


def saved_task(recipe: Recipe) -> str:
    """The task, which an encoder's head gives away without ``task`` being set."""
    if recipe.task not in ("sft", "classify"):
        return recipe.task
    saved_as = " ".join(models.load_config(recipe.model).architectures or ())
    if "ForSequenceClassification" in saved_as:
        return "classify"
    if recipe.task == "classify":
        raise SnugpackError(f"{recipe.model.name} has no classification head. Name what task=classify saved.")
    return "mlm" if "ForMaskedLM" in saved_as else "sft"


def as_trained(data: Data, tokenizer: Any) -> Data:
    """Unless ``data.chat`` is set, prompts go through the chat template if they did in the model's last run."""
    if data.chat is not None or tokenizer is None or not (style := tokenizer.init_kwargs.get(PROMPT_STYLE)):
        return data
    check_version(style["format"], 1, "The model's prompt style")
    return replace(data, chat=style["chat"])

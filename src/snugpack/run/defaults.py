"""A run goes on, and is evaluated, as it began, whatever today's defaults are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snugpack.files import read_json
from snugpack.run.checkpoint import checkpoints
from snugpack.run.folder import stored_recipe
from snugpack.run.trained import PROMPT_STYLE
from snugpack.settings.data import EACH_ROW
from snugpack.settings.recipe import Recipe

READING = ("chat", "sample_by", "split_by", "folders")
"""The keys of ``data`` whose defaults follow the files and the model."""
SETTLING = ("ignore", "at_least", "blank_answers", "as_stored", "every_file")
"""Those that settle a doubt. A run from before they existed may be given any."""
COURSE = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
)
"""The keys of ``training`` that a resumed run may change, and keeps if they are not given."""
_LOSS = {"dpo": "beta", "mlm": "probability", "gist": "reconstruct", "packing": "weighting"}


def begun_course(folder: Path) -> dict[str, Any]:
    training = (stored_recipe(folder) or {}).get("training", {})
    return {key: training[key] for key in COURSE if key in training}


def as_begun(recipe: Recipe, folder: Path) -> Recipe:
    """Return the recipe with the run's own values for the keys of ``READING`` and of the loss, unless those are set."""
    stored = stored_recipe(folder)
    if stored is None:
        return recipe
    data = stored.get("data", {})
    if "blank_answers" not in data:
        data = _defaults_before(recipe, folder) | data
    own = {key: data[key] for key in READING if key in data and getattr(recipe.data, key) is None}
    if not recipe.data.eval_share:
        own.pop("split_by", None)
    for name, key in _LOSS.items():
        section, default = getattr(recipe, name), getattr(getattr(Recipe(), name), key)
        if getattr(section, key) == default:
            recipe = replace(recipe, **{name: replace(section, **{key: stored.get(name, {}).get(key, default)})})
    return replace(recipe, data=replace(recipe.data, **own))


def _defaults_before(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return what an unset key meant in 0.1.0. Whether prompts were plain is in the tokenizer that was saved."""
    if recipe.task == "diffusion":
        return {"folders": "plain"}
    files = [place / "tokenizer_config.json" for place in (folder, *checkpoints(folder))]
    style = next((read_json(file).get(PROMPT_STYLE) for file in files if file.is_file()), None)
    return {"split_by": EACH_ROW} | ({"chat": False} if style and not style["chat"] else {})

"""``snugpack eval``: a saved model's loss and exact matches on a file."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import RenderableType

from snugpack import models
from snugpack.data.held_out import hold_out
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.report.progress import progress_bar
from snugpack.report.terminal import summary_table
from snugpack.run.defaults import as_begun
from snugpack.run.trained import saved_task
from snugpack.runner import Runner, TokenPlanner
from snugpack.runner.scoring import score_rows
from snugpack.settings.recipe import EarlyStopping, Recipe
from snugpack.tasks.base import task_class
from snugpack.tasks.text import TextTask
from snugpack.trainer.order import order_seed

_KEPT = ("seed", "data_seed", "use_cpu")  # of training.*; the others are of no use without training


def evaluate(recipe: Recipe) -> dict[str, Any]:
    """The rows are those of ``data.eval``; or those that ``data.eval_share`` holds out; or all of ``data.train``."""
    if not recipe.data.eval and not recipe.data.train:
        raise SnugpackError("Name the file, as in data.eval=rows.jsonl.")
    name = saved_task(recipe)
    kind = task_class(name)
    if not issubclass(kind, TextTask) or kind.scoring_loss is None:
        other = " Use snugpack gist eval." if name == "gist" else ""
        raise SnugpackError(f"snugpack eval serves task=sft, dpo and classify, not task={name}.{other}")
    if recipe.data.eval_share:  # the rows that the model's own run held out
        model = Path(recipe.model.name or "")
        begun = as_begun(recipe, model.parent if model.name.startswith("checkpoint-") else model)
        recipe = replace(recipe, data=replace(recipe.data, split_by=begun.data.split_by))
    training = {key: value for key, value in recipe.training.items() if key in _KEPT}
    task = kind(replace(recipe, task=name, training=training, early_stopping=EarlyStopping()))
    sets = _rows_to_score(task)
    planner = TokenPlanner(kind.scoring_loss(), replace(recipe.packing, order="trainer"), task.processor)
    for rows in sets.values():
        planner.bounds(rows, task.args.device.type)  # which refuses a sample that is over the budget
    loading = {} if task.auto is None else {"auto": task.auto}
    model = models.load_for_inference(recipe.model, task.args.device, **loading).requires_grad_(False)
    runner, figures = Runner(model, planner), {}
    for name, rows in sets.items():
        with progress_bar() as bar:
            scored = bar.track(score_rows(runner, rows, range(len(rows))), len(rows), description="Evaluating")
            figures[name] = task.figures(rows, scored)
    if "" in figures:
        return {"model": recipe.model.name, **figures[""]}
    each = [{"name": name, **own} for name, own in figures.items()]
    return {"model": recipe.model.name, "loss": fmean(own["loss"] for own in each), "sets": each}


def screen(summary: dict[str, Any]) -> RenderableType:
    def shown(figures: dict[str, Any]) -> dict[str, Any]:
        if "sets" in figures:
            return figures | {"sets": list(map(shown, figures["sets"]))}
        if "first_misses" in figures:
            return figures | {"first_misses": "\n".join(figures["first_misses"]) or "none"}
        return figures

    return summary_table(shown(summary))


def _rows_to_score(task: TextTask) -> dict[str, Store]:
    data = replace(task.opened.data, streaming=False)
    which = "data.eval" if data.eval else "the held-out rows of data.train" if data.eval_share else "data.train"
    logger.info(f"Evaluating {task.recipe.model.name} on {which}.")
    if data.eval:
        return {name: task.read_for_trained_model(own, "eval") for name, own in data.eval_sets().items()}
    rows = task.read_for_trained_model(data, "train")
    return hold_out(rows, data, order_seed(task.args))[1] if data.eval_share else rows.by_source()

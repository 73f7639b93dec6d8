"""``snugpack eval``: a saved model's loss and exact matches on a file."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import Accelerator
from rich.console import RenderableType

from snugpack import models
from snugpack.attention.group import check_group_size
from snugpack.data.held_out import hold_out
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.recipe import read_recipe
from snugpack.report.progress import progress_bar
from snugpack.report.terminal import summary_table
from snugpack.run.defaults import as_begun
from snugpack.run.earlier import run_on_its_data, trained_rows
from snugpack.run.folder import RECIPE
from snugpack.run.trained import saved_task
from snugpack.runner import Runner, TokenPlanner
from snugpack.runner.scoring import score_rows
from snugpack.settings.recipe import EarlyStopping, Recipe
from snugpack.tasks.base import task_class
from snugpack.tasks.text import TextTask
from snugpack.trainer.order import order_seed

_SEEDS = ("seed", "data_seed")
_KEPT = (*_SEEDS, "use_cpu")  # of training.*; the others are of no use without training


def evaluate(recipe: Recipe) -> dict[str, Any]:
    """The rows are those of ``data.eval``; or those that ``data.eval_share`` holds out; or all of ``data.train``."""
    if not recipe.data.eval and not recipe.data.train:
        raise SnugpackError("Name the file, as in data.eval=rows.jsonl.")
    name = saved_task(recipe)
    kind = task_class(name)
    if not issubclass(kind, TextTask) or kind.scoring_loss is None:
        other = " Use snugpack gist eval." if name == "gist" else ""
        raise SnugpackError(f"snugpack eval serves task=sft, dpo and classify, not task={name}.{other}")
    run = run_on_its_data(recipe) if recipe.data.eval_share else None
    if run is not None:
        recipe = _as_held_out(recipe, run)
    training = {key: value for key, value in recipe.training.items() if key in _KEPT}
    task = kind(replace(recipe, task=name, training=training, early_stopping=EarlyStopping()))
    sets = _rows_to_score(task, is_held_out=run is not None)
    is_alone = task.args.world_size == 1  # a run's recipe is then evaluated without its other processes
    packing = recipe.packing.on_one_process() if is_alone else recipe.packing
    check_group_size(packing.sequence_parallel, task.args.world_size)
    planner = TokenPlanner(kind.scoring_loss(), replace(packing, order="trainer"), task.processor)
    for rows in sets.values():
        planner.bounds(rows, task.args.device.type)  # which refuses a sample that is over the budget
    loading = {} if task.auto is None else {"auto": task.auto}
    model = models.load_for_inference(recipe.model, task.args.device, **loading).requires_grad_(False)
    runner, figures = Runner(model, planner, Accelerator() if packing.sequence_parallel > 1 else None), {}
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


def _rows_to_score(task: TextTask, *, is_held_out: bool) -> dict[str, Store]:
    data = replace(task.opened.data, streaming=False)
    share = "the held-out rows of data.train" if is_held_out else "a share of data.train"
    which = "data.eval" if data.eval else share if data.eval_share else "data.train"
    logger.info(f"Evaluating {task.recipe.model.name} on {which}.")
    if data.eval:
        return {name: task.read_for_trained_model(own, "eval") for name, own in data.eval_sets().items()}
    rows = task.read_for_trained_model(data, "train")
    return hold_out(rows, data, order_seed(task.args))[1] if data.eval_share else rows.by_source()


def _as_held_out(recipe: Recipe, run: Path) -> Recipe:
    """The rows are drawn as the run drew them, since any other draw takes rows that it trained on."""
    stored = read_recipe([str(run / RECIPE)])
    share = stored.data.eval_share
    if share != recipe.data.eval_share:
        raise trained_rows(recipe.data.eval_share, share, run)
    seeds = {key: value for key, value in stored.training.items() if key in _SEEDS}
    training = {key: value for key, value in recipe.training.items() if key not in _SEEDS} | seeds
    data = replace(as_begun(stored, run).data, train=recipe.data.train, eval=None)
    return replace(recipe, data=replace(data, chat_template=None), training=training)

"""The two arms. Each loads the model and the data as ``snugpack train`` does, in a process of its own."""

import pickle
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import transformers

from snugpack.attach.cpu.products import LEAST_WIDTH, prefers_onednn
from snugpack.attach.dropout import has_dropout
from snugpack.commands.bench.figures import Arm, Run
from snugpack.commands.bench.stock import stock_trainer, unpadded_trainer
from snugpack.commands.bench.timing import Result, timed, token_ratio
from snugpack.commands.heap import prepare_process, tuned_heap
from snugpack.errors import SnugpackError, first_line
from snugpack.report.overview import overview
from snugpack.report.progress import TrainingProgress
from snugpack.runner import TokenPlanner
from snugpack.runner.memory import is_out_of_memory
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import Task, find_task, weights_must_fit
from snugpack.trainer import Trainer

_STEPS_ON_CPU, _STEPS_ON_GPU = 3, 10
_ONLY_STEPS = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "report_to": [],
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
}


def packed_arm(recipe: Recipe, folder: str, steps: int | None, onednn: bool = False) -> tuple[Arm, Run]:
    """Time the run's first steps, which are noted for the stock arm. ``folder`` takes the output folder's place."""
    taken: list[tuple[int, list[Any]]] = []
    trainer: Any = None
    total = 0

    def make() -> Trainer:
        nonlocal trainer, total
        trainer = _load(recipe, folder).trainer()
        args = trainer.args
        total = trainer.set_initial_training_values(args, trainer.get_train_dataloader())[-1]
        usual = _STEPS_ON_CPU if args.device.type == "cpu" else _STEPS_ON_GPU
        args.max_steps = 1 + (steps or max(1, min(usual, total - 1)))
        _note_steps(trainer, taken)
        return trainer

    with weights_must_fit(recipe):
        result = timed(make, _as_a_command, onednn=onednn)
    planner, facts = trainer.planner, overview(recipe, trainer.args, total, None)
    is_text = isinstance(planner, TokenPlanner)
    if isinstance(planner, TokenPlanner):
        drawn = [planner.loss.samples(rows, epoch=epoch, training=True) for epoch, rows in taken]
        paths = [[path for sample in step for path in sample.paths] for step in drawn[1:]]
        work, ratio = sum(len(path) for step in paths for path in step), token_ratio(paths)
        ratio, name = ratio if planner.loss.causal else 1.0, f"snugpack, {planner.layout.name} layout"
    else:
        drawn, work, ratio, name = [], sum(image.pixels for _, step in taken[1:] for image in step), None, "snugpack"
    run = Run(
        device=facts["device"],
        precision=facts["precision"],
        step_size=facts["step_size"],
        total_steps=total,
        steps=len(taken) - 1,
        unit=planner.unit,
        work=work,
        token_ratio=ratio,
        micro_batch=trainer.args.per_device_train_batch_size,
        gains_by_onednn=is_text
        and facts["precision"] == "float32"
        and trainer.args.device.type == "cpu"
        and _is_wide(trainer)
        and prefers_onednn(),
        dropout=has_dropout(trainer.model),
        samples=pickle.dumps(drawn),
    )
    return _arm(name, result, {"budget": trainer.budget}), run


def stock_arm(recipe: Recipe, folder: str, run: Run, micro_batch: int | None) -> Arm | None:
    """Time the same steps without packing, or with no ``micro_batch``, without padding too.

    Return ``None`` if memory ran out, or if there is no trainer without padding.
    """
    unpacked = replace(recipe, packing=replace(recipe.packing, mode="off", budget=None))
    peer: Any = None

    def make() -> transformers.Trainer:
        nonlocal peer
        task = _load(unpacked, folder)
        task.args.max_steps = 1 + run.steps
        steps = pickle.loads(run.samples)  # the packed arm's own bytes
        peer = stock_trainer(task, steps, micro_batch) if micro_batch else unpadded_trainer(task, steps)
        if peer is None:
            raise _NoPeer
        return peer.trainer

    try:
        result = timed(make, _as_a_command)
    except _NoPeer:
        return None
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
            return None
        raise SnugpackError(f"The packed arm ran, but the stock arm failed: {first_line(error)}") from None
    return replace(_arm(peer.name, result, {"micro_batch": peer.micro_batch}), differences=peer.differences)


class _NoPeer(Exception):
    """Ends a timing whose model, once loaded, turns out to have no such trainer."""


def _is_wide(trainer: Trainer) -> bool:
    return trainer.model.get_input_embeddings().weight.shape[1] >= LEAST_WIDTH


def _load(recipe: Recipe, folder: str) -> Task:
    no_pictures = replace(recipe.diffusion, pictures=replace(recipe.diffusion.pictures, count=0))
    task = find_task(replace(recipe, diffusion=no_pictures))
    task.args.output_dir, task.args.resume_from_checkpoint = folder, None
    prepare_process(task)
    task.check_evaluation()
    task.data = replace(task.data, held={})
    for name, value in _ONLY_STEPS.items():
        setattr(task.args, name, value)
    return task


def _note_steps(trainer: Any, taken: list[tuple[int, list[Any]]]) -> None:
    draw = trainer.get_batch_samples

    def draw_and_note(batches: Iterator[Any], count: int, device: Any) -> Any:
        step = list(islice(batches, count))
        if step:
            taken.append((trainer.epoch(), [sample for batch in step for sample in trainer.feed.samples(batch)]))
        return draw(iter(step), count, device)

    trainer.get_batch_samples = draw_and_note


@contextmanager
def _as_a_command(trainer: transformers.Trainer) -> Iterator[None]:
    """Both arms get the heap that ``snugpack train`` has."""
    with closing(TrainingProgress()) as bar, tuned_heap(trainer):
        trainer.add_callback(bar)
        yield


def _arm(name: str, result: Result, settings: dict[str, Any]) -> Arm:
    return Arm(trainer=name, settings=settings, seconds=result.seconds, peak=result.peak, losses=result.losses)

"""``snugpack train``, for any task."""

import dataclasses
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from accelerate.utils import broadcast_object_list, gather_object
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerControl, set_seed

from snugpack.errors import SnugpackError, logger
from snugpack.report.progress import ProgressBar
from snugpack.settings.recipe import Recipe, Wandb
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.folder import RECIPE, RESULTS, starting_point, whole_files
from snugpack.tasks.job import Job, find_task
from snugpack.trainer import Trainer


def run(recipe: Recipe) -> dict[str, Any]:
    """Train, save, and return the run's figures."""
    task = find_task(recipe)
    args = training_arguments(recipe, task.defaults(recipe))
    folder, checkpoint = broadcast_object_list([starting_point(recipe)])[0]
    args.output_dir = str(folder)
    _tell_wandb(recipe.wandb)
    set_seed(args.seed)  # for weights that start at random
    job = task.job(recipe, args)
    if job.eval is None and args.eval_strategy != "no":
        raise SnugpackError("training.eval_strategy needs samples to evaluate. Set data.eval or data.eval_share.")
    args.eval_on_start = job.eval is not None and recipe.training.get("eval_on_start", checkpoint is None)
    bar, interrupt = ProgressBar(), _Interrupt()
    trainer = _trainer(recipe, job, args, [*job.callbacks, bar, interrupt, _WriteRecipe(recipe, folder)])
    try:
        with interrupt.listening():
            metrics = trainer.train(checkpoint).metrics
    finally:
        bar.close()
    figures = {"output_dir": str(folder), "steps": trainer.state.global_step, "budget": trainer.budget}
    if interrupt.stopped:
        logger.info("Saved a checkpoint. To go on, repeat the command with training.resume_from_checkpoint=true.")
        return {**figures, "interrupted": True}
    figures |= {"train_loss": metrics["train_loss"], "seconds": metrics["train_runtime"]}
    if saved := [entry["work_saved"] for entry in trainer.state.log_history if "work_saved" in entry]:
        figures["work_saved"] = sum(saved) / len(saved)
    if job.eval is not None:
        figures |= _evaluation(trainer)
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    with whole_files(folder) as staging:
        trainer.save_model(str(staging))
    trainer.save_state()
    if job.finish is not None:
        figures |= job.finish(trainer, folder)
    if args.should_save:
        (folder / RESULTS).write_text(json.dumps(figures, indent=2, default=str))
    return figures


def _trainer(recipe: Recipe, job: Job, args: Any, callbacks: list[TrainerCallback]) -> Trainer:
    try:
        trainer = job.trainer(
            model=job.model,
            args=args,
            train_dataset=job.train,
            eval_dataset=job.eval,
            processing_class=job.tokenizer,
            callbacks=callbacks,
            packing=recipe.packing,
            _objective=job.objective,
        )
    except (ValueError, ImportError, RuntimeError) as error:  # the stock checks of options, such as report_to
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise SnugpackError(" ".join(str(error).split())) from None
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    return trainer


def _evaluation(trainer: Trainer) -> dict[str, Any]:
    entries = {entry["step"]: entry for entry in trainer.state.log_history if "eval_loss" in entry}
    last = None if trainer.args.load_best_model_at_end else entries.get(trainer.state.global_step)
    timings = ("_runtime", "_per_second", "_time")
    after = {k: v for k, v in (last or trainer.evaluate()).items() if k.startswith("eval_") and not k.endswith(timings)}
    return {"eval_loss_before": entries[0]["eval_loss"], **after} if 0 in entries else after


def _tell_wandb(wandb: Wandb) -> None:
    """These take effect only with ``training.report_to=wandb``."""
    names = {"ENTITY": wandb.entity, "PROJECT": wandb.project, "TAGS": wandb.tag, "RUN_GROUP": wandb.group}
    os.environ.update({f"WANDB_{name}": value for name, value in names.items() if value})


class _WriteRecipe(TrainerCallback):
    """Not before the first step has worked, so that a refused run leaves its folder free."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._recipe, self._path, self._written = recipe, folder / RECIPE, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and not self._written:
            fields = json.loads(json.dumps(dataclasses.asdict(self._recipe), default=str), object_hook=_without_unset)
            self._path.write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), encoding="utf-8")
            self._written = True


def _without_unset(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if value is not None and value != {}}


class _Interrupt(TrainerCallback):
    """Ctrl-C finishes the step and saves a checkpoint. A second one stops at once."""

    def __init__(self) -> None:
        self._asked = self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, self._ask)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _ask(self, *_: Any) -> None:
        if self._asked and "RANK" not in os.environ:  # a launcher passes on the signal that the terminal already sent
            raise KeyboardInterrupt
        self._asked = True
        os.write(2, b"\nFinishing this step and saving a checkpoint. Ctrl-C again stops at once.\n")

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if any(gather_object([self._asked])) and state.global_step < state.max_steps:
            self.stopped = control.should_save = control.should_training_stop = True

"""``snugpack train``, for any task."""

import json
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object, patch_environment
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerControl, set_seed

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.notices import logger, notice_scope
from snugpack.report.progress import TrainingProgress
from snugpack.settings.recipe import Recipe, Wandb
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.folder import RESULTS, claim, is_used, starting_point, whole_files
from snugpack.tasks.job import Job, find_task
from snugpack.trainer import Trainer
from snugpack.trainer.engine import is_out_of_memory


def run(recipe: Recipe) -> dict[str, Any]:
    """Train, save, and return the run's summary."""
    try:
        with notice_scope(), _wandb_environment(recipe.wandb):
            return _run(recipe)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    raise SnugpackError(
        "Out of memory outside any pass: the weights and optimiser state alone do not fit. "
        "These help: LoRA (model.lora.rank=16), model.quantize=4bit, or a smaller model."
    )


def _run(recipe: Recipe) -> dict[str, Any]:
    task = find_task(recipe)
    args = training_arguments(recipe, task.defaults(recipe))
    folder, checkpoint = broadcast_object_list([starting_point(recipe)])[0]
    args.output_dir, new = str(folder), not is_used(folder)
    args.resume_from_checkpoint = checkpoint  # the model has to be built as the checkpoint's was
    set_seed(args.seed)  # for weights that start at random
    job = task.job(recipe, args)
    if job.eval is None and args.eval_strategy != "no":
        raise SnugpackError("training.eval_strategy needs samples to evaluate. Set data.eval or data.eval_share.")
    args.eval_on_start = job.eval is not None and recipe.training.get("eval_on_start", checkpoint is None)
    if args.should_save:
        claim(folder, recipe, new=new)
    bar, interrupt = TrainingProgress(), _Interrupt()
    try:
        trainer = _trainer(recipe, job, args, [*job.callbacks, bar, interrupt])
        with interrupt.listening():
            metrics = trainer.train(checkpoint).metrics
    except (SnugpackError, RuntimeError):
        if new and args.should_save and not interrupt.stepped:  # a run that never began leaves its folder free
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        bar.close()
    summary = {"output_dir": str(folder), "steps": trainer.state.global_step, "budget": trainer.budget}
    if interrupt.stopped:
        logger.info("Saved a checkpoint. To go on, repeat the command with training.resume_from_checkpoint=true.")
        return {**summary, "interrupted": True}
    summary |= {"train_loss": metrics["train_loss"], "seconds": metrics["train_runtime"]}
    if saved := [entry["work_saved"] for entry in trainer.state.log_history if "work_saved" in entry]:
        summary["work_saved"] = sum(saved) / len(saved)
    if job.eval is not None:
        summary |= _evaluation(trainer)
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    with whole_files(folder) as staging:
        trainer.save_model(str(staging))
    trainer.save_state()
    if job.finish is not None:
        summary |= job.finish(trainer, folder)
    if args.should_save:
        (folder / RESULTS).write_text(json.dumps(summary, indent=2, default=str))
    return summary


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
    models.convert_on_load(trainer)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    return trainer


def _evaluation(trainer: Trainer) -> dict[str, Any]:
    entries = {entry["step"]: entry for entry in trainer.state.log_history if "eval_loss" in entry}
    last = None if trainer.args.load_best_model_at_end else entries.get(trainer.state.global_step)
    timings = ("_runtime", "_per_second", "_time")
    after = {k: v for k, v in (last or trainer.evaluate()).items() if k.startswith("eval_") and not k.endswith(timings)}
    return {"eval_loss_before": entries[0]["eval_loss"], **after} if 0 in entries else after


@contextmanager
def _wandb_environment(wandb: Wandb) -> Iterator[None]:
    """These take effect only with ``training.report_to=wandb``."""
    names = {"ENTITY": wandb.entity, "PROJECT": wandb.project, "TAGS": wandb.tag, "RUN_GROUP": wandb.group}
    with patch_environment(**{f"WANDB_{name}": value for name, value in names.items() if value}):
        yield


class _Interrupt(TrainerCallback):
    """Ctrl-C finishes the step and saves a checkpoint. A second one stops at once."""

    def __init__(self) -> None:
        self._asked = self.stepped = self.stopped = False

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
        self.stepped = True
        if any(gather_object([self._asked])) and state.global_step < state.max_steps:
            self.stopped = control.should_save = control.should_training_stop = True

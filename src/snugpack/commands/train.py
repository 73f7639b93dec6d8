"""``snugpack train``, for any task."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments

from snugpack.attention.group import check_group_size
from snugpack.commands.heap import prepare_process, tuned_heap
from snugpack.errors import SnugpackError
from snugpack.files import needing_room
from snugpack.notices import logger, notice_scope
from snugpack.report.progress import TrainingProgress
from snugpack.report.review import Review
from snugpack.report.trackers import WholeRecipe, wandb_environment
from snugpack.run.checkpoint import GO_ON, STATE, failing_together, staged
from snugpack.run.defaults import as_begun
from snugpack.run.earlier import check_base, check_held_out
from snugpack.run.folder import MERGED, RESULTS, as_fields, clear, set_aside, write_recipe
from snugpack.run.identity import check_data, check_settings, identity
from snugpack.run.machines import check_same_data, on_every_machine
from snugpack.run.note import Note, write_note
from snugpack.run.results import write_results
from snugpack.run.start import Start, starting
from snugpack.run.upload import Upload
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import Task, find_task, weights_must_fit
from snugpack.tasks.text import TextTask
from snugpack.trainer import Trainer
from snugpack.trainer.divergence import Divergence
from snugpack.trainer.early_stopping import EarlyStop
from snugpack.trainer.order import step_size
from snugpack.trainer.rates import NewRate
from snugpack.trainer.resuming import is_sharded, mean_loss
from snugpack.trainer.signals import Interrupt, Interrupted


def run(recipe: Recipe) -> dict[str, Any]:
    """Train, save, and return the run's summary."""
    with weights_must_fit(recipe), notice_scope(), wandb_environment(recipe.wandb):
        return _run(recipe)


def _run(recipe: Recipe) -> dict[str, Any]:
    task = find_task(recipe)
    args = task.args
    check_group_size(recipe.packing.sequence_parallel, args.world_size)
    prepare_process(task)
    with ExitStack() as stack:
        with failing_together():
            own = stack.enter_context(starting(recipe)) if args.process_index == 0 else None
        start = on_every_machine(broadcast_object_list([own])[0], args)
        if start.saved:
            recipe = as_begun(recipe, start.checkpoint.parent if start.checkpoint else start.saved)
        task.recipe = replace(recipe, training=start.kept | recipe.training)
        for name in start.kept:
            setattr(args, name, task.recipe.training[name])
        args.output_dir = str(start.folder)
        args.resume_from_checkpoint = start.saved and str(start.saved)  # the model is built as it was there
        begun = _Begun(start.folder)
        try:
            with needing_room(start.folder, GO_ON):
                return _train(task, start, begun)
        except BaseException:
            if start.new and args.should_save and not begun.stepped:  # the corrected command finds it free
                clear(start.folder)
            raise


def _train(task: Task, start: Start, begun: TrainerCallback) -> dict[str, Any]:
    recipe, args, folder = task.recipe, task.args, start.folder
    trainer = _load(task, start)
    with failing_together():
        upload = (
            Upload(recipe.training, folder) if recipe.training.get("push_to_hub") and args.process_index == 0 else None
        )
    if start.results is not None:
        if trainer.set_initial_training_values(args, trainer.get_train_dataloader())[-1] <= start.planned:
            logger.info(f"The run in {folder} has finished, so nothing changes. To train on, ask for more steps.")
            return _uploaded(start.results, upload, folder)
        if start.checkpoint is None:
            raise SnugpackError(
                f"The run in {folder} has finished, and has no checkpoint to train on from. "
                f"A new run can begin from its weights with model.name={folder}."
            )
    if (folder / MERGED).is_dir() and not recipe.model.lora.merge:
        raise SnugpackError(
            f"{folder / MERGED} would keep the earlier weights. "
            "Move it away, or set model.lora.merge=true to replace it."
        )
    with failing_together():
        if args.should_save:
            write_recipe(folder, recipe)
    bar, interrupt = TrainingProgress(), Interrupt()
    early = [EarlyStop(recipe.early_stopping)] if recipe.early_stopping.patience else []
    tracked = WholeRecipe(trainer, as_fields(recipe))
    for callback in tracked, NewRate(), bar, *early, interrupt, Divergence(trainer), begun, *filter(None, [upload]):
        trainer.add_callback(callback)
    review = Review(recipe, task.data, trainer, answers=task.answers_prompts, hints=task.has_telling_loss)
    with interrupt.listening():  # a signal after the last step lets the run end
        try:
            with tuned_heap(trainer):
                seconds = trainer.train(args.resume_from_checkpoint).metrics["train_runtime"]
        except Interrupted as stop:
            logger.info("Saved a checkpoint. To go on, repeat the command with training.resume_from_checkpoint=true.")
            return {**_position(trainer), "interrupted": True, "signal": stop.signal.name}
        finally:
            bar.close()
        trainer.take_up_unlogged()  # a run that had no step left has not done so
        summary = _position(trainer) | {"train_loss": mean_loss(trainer), "seconds": seconds}
        summary |= _finish(task, trainer, folder) | review.after(folder)
        with failing_together():
            if args.should_save:
                write_results(folder, summary)
    return _uploaded(summary, upload, folder)


def _uploaded(summary: dict[str, Any], upload: Upload | None, folder: Path) -> dict[str, Any]:
    with failing_together():
        if upload is not None:
            write_results(folder, summary)  # an earlier release has left the sample answers in it
            summary = summary | {"uploaded": upload.finish()}
    return summary


def _load(task: Task, start: Start) -> Trainer:
    """Refuse, as early as possible, to go on with anything but what the run began with."""
    recipe, args, saved = task.recipe, task.args, start.saved or start.folder
    if start.first:
        check_settings(start.first, recipe, step_size(args), saved)
        task.check_resumed(start.first, saved)
    check_base(recipe.model)
    if isinstance(task, TextTask) and not start.first:
        check_held_out(recipe)
    data = task.data  # which may change the step's size
    task.check_evaluation()
    args.eval_on_start = bool(data.held) and not start.checkpoint and recipe.training.get("eval_on_start", True)
    trainer = task.trainer()
    trainer.identity = identity(
        recipe, args, step_size(args), data, task.model
    )  # a model from the hub is in the cache by now
    check_same_data(trainer.identity, args)
    if start.first:
        check_data(start.first, trainer.identity, saved)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    return trainer


def _position(trainer: Trainer) -> dict[str, Any]:
    own, chosen = trainer.args.gradient_checkpointing, trainer.checkpointing
    passes = {"budget": trainer.budget, "gradient_checkpointing": bool(own if chosen is None else chosen)}
    return {"output_dir": trainer.args.output_dir, "steps": trainer.state.global_step, **passes}


def _finish(task: Task, trainer: Trainer, folder: Path) -> dict[str, Any]:
    """Evaluate and save the model, and return what that adds to the summary."""
    summary = {}
    saved = [entry["work_saved"] for entry in trainer.state.log_history if "work_saved" in entry]
    if saved:
        summary["work_saved"] = sum(saved) / len(saved)
    if task.data.held:
        summary |= _evaluation(trainer)
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    with staged(folder, collective=is_sharded(trainer)) as staging:
        trainer.save_model(str(staging))
        if trainer.args.should_save:
            trainer.state.save_to_json(str(staging / STATE))
            write_note(staging, Note(run=trainer.identity))
    return summary | task.finish(trainer, folder)


def _evaluation(trainer: Trainer) -> dict[str, Any]:
    entries = {entry["step"]: entry for entry in trainer.state.log_history if "eval_loss" in entry}
    last = None if trainer.args.load_best_model_at_end else entries.get(trainer.state.global_step)
    timings = ("_runtime", "_per_second", "_time")
    after = {k: v for k, v in (last or trainer.evaluate()).items() if k.startswith("eval_") and not k.endswith(timings)}
    first = entries.get(0, {})
    return {f"{name}_before": first[name] for name in after if name.endswith("_loss") and name in first} | after


class _Begun(TrainerCallback):
    """From its first step on, the folder is this run's, and an earlier result or a later checkpoint is out of date."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.stepped = folder, False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if not self.stepped and args.should_save:
            (self._folder / RESULTS).unlink(missing_ok=True)
            set_aside(self._folder, since=state.global_step)
        self.stepped = True

"""Save checkpoints, and go on from one exactly as the unbroken run would have."""

import math
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer_utils import has_length

from snugpack.attach.cpu.products import CHOICES
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.models.resuming import load_converted
from snugpack.notices import logger, say_once
from snugpack.objective import Objective, TokenObjective
from snugpack.trainer.checkpoint import (
    STATE,
    checkpoints,
    failing_together,
    first_whole,
    read_note,
    rotate,
    staged,
    tensor_sizes,
    up_to,
    write_note,
)

_FIRST_DEPTH = 1024  # the tokens that order=grouped compared, where a checkpoint's note does not say
OWN_RATE = "own_rate"  # in a group of parameters that does not follow ``learning_rate``


class Resuming(transformers.Trainer):
    """The part of ``snugpack.Trainer`` that writes and reads checkpoints."""

    budget: int | None
    _objective: Objective

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._identity: dict[str, Any] | None = None  # what ``snugpack train`` knows its run by
        self._checkpointing: bool | None = None  # chosen with the budget; None keeps the user's setting
        self._staging: Path | None = None
        self._unlogged: dict[str, Any] | None = None  # the resumed checkpoint's steps since its last log entry

    def _whole_checkpoint(self, asked: str | Path | bool | None) -> str | None:
        """The one asked for, or the last whole one before it. The first process decides, for it has every file."""
        if not asked:
            return None
        folder, found = Path(self.args.output_dir if asked is True else asked).expanduser(), None
        with failing_together():
            if self.args.process_index == 0:
                candidates = checkpoints(folder) if asked is True else up_to(folder) * folder.is_dir()
                if not (found := first_whole(candidates, weights_only=self.args.save_only_model)):
                    raise SnugpackError(f"No valid checkpoint found in {folder}.")
                if self.args.save_only_model and not any(found.glob("rng_state*")):
                    say_once(f"{found} holds weights only (save_only_model), so the optimiser starts afresh.")
        return gather_object([str(found)])[0]

    def _take_up_order(self, checkpoint: str | None) -> None:
        """A run keeps the order of steps that it began with."""
        if isinstance(self._objective, TokenObjective):
            depth = read_note(Path(checkpoint)).get("grouping_depth", _FIRST_DEPTH) if checkpoint else None
            self._objective.grouping_depth = depth

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, state = self.args, self.state
        run, name = Path(super()._get_output_dir(trial)), f"checkpoint-{state.global_step}"
        unlogged = {"loss": self._unlogged_loss(), "steps": state.global_step - self._globalstep_last_logged}
        push, best = args.push_to_hub, state.best_global_step

        def seal(staging: Path) -> None:
            if args.should_save:
                state.save_to_json(str(staging / name / STATE))
                sizes = tensor_sizes(staging / name)
                order = {"grouping_depth": getattr(self._objective, "grouping_depth", None)}
                chosen = {"budget": self.budget, "checkpointing": self._checkpointing, "onednn": CHOICES, **order}
                write_note(staging / name, **chosen, sizes=sizes, unlogged=unlogged, run=self._identity)

        with staged(run, name, collective=self._is_sharded(), seal=seal) as staging:
            # An upload has to wait for the rename. The stock search for the best would wait for a process that failed.
            self._staging, args.push_to_hub, state.best_global_step = staging, False, None
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging, args.push_to_hub, state.best_global_step = None, push, best
            if best and (best == state.global_step or (run / f"checkpoint-{best}").is_dir()):
                state.best_model_checkpoint = str(run / f"checkpoint-{best}")
        if push:
            self._push_from_checkpoint(str(run / name))
        if args.should_save:
            rotate(run / name, args.save_total_limit, state.best_model_checkpoint)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._is_sharded() or not load_converted(self.model, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self._is_sharded() or not load_converted(self.model, Path(str(self.state.best_model_checkpoint))):
            super()._load_best_model()

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epochs that are done, and the micro-batches of the next one."""
        done = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        self._unlogged = read_note(Path(checkpoint)).get("unlogged") if checkpoint else None
        if not checkpoint or has_length(self.train_dataset) or self.train_dataset is None or self.args.ignore_data_skip:
            return done
        # The stock loop resumes a stream in its first round. But `epoch` is its rounds, plus this one's share of steps.
        state = read_json(Path(checkpoint, STATE))
        rounds = max(0, math.ceil(state["epoch"]) - 1)
        steps = math.ceil(round((state["epoch"] - rounds) * state["max_steps"], 5))
        return rounds, steps * self.args.gradient_accumulation_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The stock loop asks whether to stop only after a step."""
        self._take_up_unlogged()
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        if not self.control.should_training_stop:
            super()._run_epoch(*args, **kwargs)

    def _mean_loss(self) -> float:
        """Over all steps, those before the checkpoint too. All processes call this together."""
        self._take_up_unlogged()
        losses = {entry["step"]: entry["loss"] for entry in self.state.log_history if "loss" in entry}
        logged = sum(losses[step] * (step - before) for before, step in zip([0, *losses], losses, strict=False))
        return (logged + self._unlogged_loss()) / self.state.global_step

    def _take_up_unlogged(self) -> None:
        if unlogged := self._unlogged:
            self._tr_loss += unlogged["loss"]
            self._total_loss_scalar -= unlogged["loss"]  # which covers this call's steps alone
            self._globalstep_last_logged -= unlogged["steps"]
            self._unlogged = None

    def _unlogged_loss(self) -> float:
        return sum(gather_object([float(self._tr_loss)])) / self.args.world_size

    def _is_sharded(self) -> bool:
        """These engines keep checkpoints of their own."""
        return self.is_fsdp_enabled or self.is_deepspeed_enabled


class NewRate(transformers.TrainerCallback):
    """A checkpoint brings its own learning rate, whatever the arguments say. This gives them the last word."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        scheduler, rate = parts["lr_scheduler"], args.learning_rate
        if not state.global_step or (before := getattr(scheduler, "base_lrs", [rate])[0]) == rate:
            return
        if not isinstance(scheduler, LambdaLR):
            raise SnugpackError(f"This schedule cannot change its rate. Resume with training.learning_rate={before:g}.")
        logger.info(f"Going on with training.learning_rate={rate:g} in place of {before:g}.")
        scheduler.base_lrs = [group.get(OWN_RATE, rate) for group in parts["optimizer"].param_groups]
        for group, own, shape in zip(
            parts["optimizer"].param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
        ):
            group["initial_lr"], group["lr"] = own, own * shape(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in parts["optimizer"].param_groups]

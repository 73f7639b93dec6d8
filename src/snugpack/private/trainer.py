"""Private parts of ``transformers.Trainer``, and of TRL's trainers."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn

from snugpack.private.models import saving_on_any_rank

PREPARING_METHODS = ("_prepare_inputs", "_prepare_input")
"""A subclass that overrides one of these changes its batches."""
COUNTING_METHOD = "_get_num_items_in_batch"


class HookedTrainer(transformers.Trainer):
    """The stock trainer, whose private steps call the hooks below. ``snugpack.Trainer`` fills those in."""

    _staging: Path | None = None

    def _write_checkpoint(self, run: Path, write_into: Callable[[Path], None]) -> None:
        """``write_into(folder)`` has the stock trainer write its checkpoint below that folder."""
        raise NotImplementedError

    def _load_weights(self, checkpoint: Path) -> bool:
        """Return ``False`` to leave it to the stock trainer."""
        raise NotImplementedError

    def _resume_position(self, checkpoint: Path | None, stock: tuple[int, int]) -> tuple[int, int]:
        """Return the epochs that are done, and the micro-batches of the next one."""
        raise NotImplementedError

    def _begin_epoch(self) -> bool:
        """Return whether the epoch is to run."""
        raise NotImplementedError

    def _kept_columns(self, stock: list[str]) -> list[str]:
        raise NotImplementedError

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        stock_save = super()._save_checkpoint

        def write_into(folder: Path) -> None:
            self._staging = folder
            try:
                stock_save(model, trial)
            finally:
                self._staging = None

        self._write_checkpoint(Path(self._get_output_dir(trial)), write_into)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        """The stock method pickles the arguments, and with them the token for the hub."""
        with patch.object(self.args, "hub_token", None), saving_on_any_rank(self.model):
            super()._save(*args, **kwargs)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_weights(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_weights(Path(str(self.state.best_model_checkpoint))):
            super()._load_best_model()

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        stock = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        return self._resume_position(Path(checkpoint) if checkpoint else None, stock)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._begin_epoch():
            super()._run_epoch(*args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = self._kept_columns(self._signature_columns)


def is_saving_checkpoint(trainer: HookedTrainer) -> bool:
    return trainer._staging is not None


def push_checkpoint(trainer: transformers.Trainer, checkpoint: Path) -> None:
    trainer._push_from_checkpoint(str(checkpoint))


def unlogged_loss(trainer: transformers.Trainer) -> float:
    """Return this process's sum of the losses since the last log entry."""
    return float(trainer._tr_loss)


def unlogged_steps(trainer: transformers.Trainer) -> int:
    return trainer.state.global_step - trainer._globalstep_last_logged


def add_unlogged(trainer: transformers.Trainer, loss: float, steps: int) -> None:
    """Have the next log entry cover steps from before the run was resumed."""
    trainer._tr_loss += loss
    trainer._total_loss_scalar -= loss  # which covers this call's steps alone
    trainer._globalstep_last_logged -= steps


def set_last_rates(scheduler: Any, rates: list[float]) -> None:
    scheduler._last_lr = rates


def knows_labels_shift(trainer: transformers.Trainer) -> bool:
    """Whether the trainer leaves each row's first label out of its count."""
    return getattr(trainer, "_loss_shifts_labels", False)


def prepare_inputs(trainer: transformers.Trainer, batch: Any) -> Any:
    return trainer._prepare_inputs(batch)


def count_labels(trainer: transformers.Trainer, batch: Any) -> torch.Tensor | None:
    """Return what the stock trainer divides a batch's summed loss by, over all processes."""
    return trainer._get_num_items_in_batch([batch], trainer.args.device)


def collator_without_unused_columns(trainer: transformers.Trainer) -> Callable[[list[Any]], Any]:
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def use_one_device(args: transformers.TrainingArguments) -> None:
    args._n_gpu = min(1, args.n_gpu)


def has_pictures(trl_trainer: Any) -> bool:
    return trl_trainer._is_vision_dataset


def count_tokens(trl_trainer: Any, tokens: int) -> None:
    trl_trainer._total_train_tokens += tokens


def log_token_count(trl_trainer: Any) -> None:
    mode = "train" if trl_trainer.model.training else "eval"
    trl_trainer._metrics[mode]["num_tokens"] = [trl_trainer._total_train_tokens]


def taking_tokens(trl_trainer_class: Any) -> Any:
    """Return a subclass of TRL's trainer that takes its rows as they are, already tokenised."""

    class Tokenised(trl_trainer_class):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    return Tokenised


SCORING_METHOD = "_get_per_token_logps_and_entropies"
"""With this, TRL's GRPO and RLOO trainers score a whole generation batch, ``batch_size`` rows a call."""


def generated_batches(trainer: transformers.Trainer) -> list[Any]:
    """Return the micro-batches into which one of TRL's online trainers has cut what it last generated."""
    return getattr(trainer, "_buffered_inputs", None) or []


def scoring_labelled_cells() -> AbstractContextManager[object]:
    """Have TRL's head, if TRL is loaded, score only the cells that have a label. By itself it does so only on CUDA."""
    module = sys.modules.get("trl.trainer.utils")
    return patch.object(module, "_use_triton", lambda device: True) if hasattr(module, "_use_triton") else nullcontext()

"""What a run leaves behind as it goes."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from transformers import TrainerCallback, TrainerState, TrainingArguments

from snugpack.diffusion.denoiser import Denoiser
from snugpack.diffusion.examples import Examples
from snugpack.diffusion.export import save_additions
from snugpack.diffusion.painter import Painter
from snugpack.files import replacing
from snugpack.notices import say_once
from snugpack.private.trainer import is_saving_checkpoint
from snugpack.trainer import Trainer
from snugpack.trainer.rates import OWN_RATE


class ImageTrainer(Trainer):
    def __init__(self, *args: Any, text_encoder_lr: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._text_rate = text_encoder_lr

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """With a rate of their own, the text encoders' weights move to groups after the stock ones."""
        new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if new and self._text_rate is not None:
            text = set(self.model.encoders.parameters())
            for group in list(optimizer.param_groups):
                moved = [weight for weight in group["params"] if weight in text]
                if moved:
                    group["params"] = [weight for weight in group["params"] if weight not in text]
                    optimizer.add_param_group(
                        group | {"params": moved, "lr": self._text_rate, OWN_RATE: self._text_rate}
                    )
        return optimizer

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Only checkpoints get the raw state. Beside the exported files, it would be mistaken for one of them."""
        if is_saving_checkpoint(self):
            super().save_model(*args, **kwargs)


class Snapshots(TrainerCallback):
    """Draws pictures at the start, at each checkpoint and at the end, and makes each checkpoint usable as it is."""

    def __init__(self, model: Denoiser, painter: Painter, train: Examples, token: str | None) -> None:
        self._model, self._painter, self._train, self._token = model, painter, train, token
        self._drawn: int | None = None
        self._unsaved: dict[int, Image] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if not state.global_step:
            self._draw(args, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        self._save(args)  # The first pictures wait for a step to work, so that a refused run leaves its folder free.

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and checkpoint.is_dir():
            save_additions(self._model, self._token, checkpoint)
        self._draw(args, state)
        self._save(args)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:  # the weights are then those of an earlier step
            self._draw(args, state)
            self._save(args)

    def _draw(self, args: TrainingArguments, state: TrainerState) -> None:
        if not self._painter.settings.count or not state.is_world_process_zero or self._drawn == state.global_step:
            return
        self._drawn, was_training = state.global_step, self._model.training
        try:
            self._unsaved[state.global_step] = self._painter.sheet(self._model.eval(), self._train, args.seed)
        except torch.OutOfMemoryError:
            say_once("There is too little memory to draw pictures. Training goes on without them.")
        finally:
            self._model.train(was_training)

    def _save(self, args: TrainingArguments) -> None:
        while self._unsaved:
            step, sheet = self._unsaved.popitem()
            with replacing(Path(args.output_dir, "pictures", f"step-{step:06}.png")) as draft:
                sheet.save(draft)

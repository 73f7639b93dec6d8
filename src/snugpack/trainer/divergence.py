"""Stop a run whose numbers are no longer finite, before it saves them."""

import math
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.run.checkpoint import checkpoints, step_of
from snugpack.trainer.loop import Trainer

_MOST_OVERFLOWS = 3  # in a row: float16's scaler skips such a step, but cannot cure an overflow in forward


class Divergence(TrainerCallback):
    """A step that float16's scaler skips has a finite loss and changes no weight, so it passes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._overflows = 0
        self._checked = 0  # the step after which the weights were last looked at

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        loss = sum(gather_object([float(self._trainer.step_log.last_loss)]))
        self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
        harmless = args.fp16 and self._trainer.accelerator.optimizer_step_was_skipped
        if self._overflows >= (min(_MOST_OVERFLOWS, state.max_steps) if harmless else 1):
            self._stop(f"The loss became {_spelt(loss)} at step {state.global_step:,}", before_update=True)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """A gradient can spoil the weights in a step whose loss was finite."""
        used = control.should_save or control.should_evaluate or control.should_training_stop
        if used and self._checked != state.global_step:
            self._checked = state.global_step
            if not all(gather_object([_has_finite_weights(self._trainer.model)])):
                self._stop(f"The weights became NaN or infinite by step {state.global_step:,}")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        """A batch without supervised tokens gives NaN too, but from the first evaluation on."""
        losses = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
        if losses and math.isfinite(losses[0]) and not math.isfinite(losses[-1]):
            self._stop(f"The evaluation loss became {_spelt(losses[-1])} at step {state.global_step:,}")

    def _stop(self, what: str, *, before_update: bool = False) -> NoReturn:
        args, step = self._trainer.args, self._trainer.state.global_step
        causes = []
        if args.fp16:
            causes.append("float16 overflows in this model: set training.bf16=true or training.fp16=false")
        if before_update and step == self._overflows:
            causes.append("the model's own weights or a number in the data, since nothing had been trained yet")
        else:
            causes.append(f"training.learning_rate={args.learning_rate:g} is too high: try a tenth of it")
        kept = _what_is_kept(Path(args.output_dir), step, before_update)
        raise SnugpackError(f"{what}. The likely cause: {'; or '.join(causes)}. {kept}")


def _what_is_kept(folder: Path, step: int, before_update: bool) -> str:
    """A step's loss comes from the weights of the step before, so a checkpoint of those is in doubt."""
    saved = [one for one in checkpoints(folder) if step_of(one) < step]
    if not saved:
        return "Nothing was saved. To begin again in the same folder, add training.resume_from_checkpoint=true."
    doubt = ""
    if before_update and step_of(saved[0]) == step - 1:
        doubt = f" {saved.pop(0)} holds the weights that gave this loss."
    way = f"Go on with training.resume_from_checkpoint={saved[0]}" if saved else "Begin again in another folder"
    return f"No model was saved.{doubt} {way}."


def _has_finite_weights(model: torch.nn.Module) -> bool:
    trained = (weight.detach() for weight in model.parameters() if weight.requires_grad)
    own = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in trained)
    return all(weight.isfinite().all() for weight in own)


def _spelt(loss: float) -> str:
    return "NaN" if math.isnan(loss) else "infinite"

"""A run's losses: their picture, and what they say of its length."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from transformers import TrainerState

_FEW_STEPS, _SHORT_RUN = 10, 50
_LEARNT = 0.05  # a loss with nothing left to gain
_STILL_FALLING = 0.9  # the last third's loss against the middle third's
_ROSE, _NOISE = 1.1, 0.05  # the held-out loss has to rise by this factor and this much more
_GAP = 1.0  # between the held-out loss and the training loss


@dataclass(frozen=True, kw_only=True)
class Curves:
    training: dict[int, float]  # by step
    held_out: dict[int, float]
    sets: dict[str, dict[int, float]] = field(default_factory=dict)  # named ones, of which ``held_out`` is the mean
    steps: int
    epochs: float
    kept_best: bool  # whether the saved model is the best checkpoint's

    @classmethod
    def of(cls, state: TrainerState, *, kept_best: bool, sets: Iterable[str] = ()) -> "Curves":
        def logged(name: str) -> dict[int, float]:
            return {one["step"]: one[name] for one in state.log_history if math.isfinite(one.get(name, math.nan))}

        return cls(
            training=logged("loss"),
            held_out=logged("eval_loss"),
            sets={name: logged(f"eval_{name}_loss") for name in sets if name},
            steps=state.global_step,
            epochs=state.epoch or 0,
            kept_best=kept_best,
        )

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 3.2), dpi=110)
        figure.subplots_adjust(left=0.1, right=0.97, bottom=0.15, top=0.95)
        axes = figure.subplots()
        marker = "." if len(self.training) < _FEW_STEPS else ""
        axes.plot(list(self.training), list(self.training.values()), marker + "-", label="training", color="#4a7fc1")
        if self.held_out and not self.sets:
            axes.plot(list(self.held_out), list(self.held_out.values()), "o:", label="evaluation", color="#d9600a")
        for number, (name, losses) in enumerate(self.sets.items()):
            axes.plot(
                list(losses), list(losses.values()), "o:", label=f"evaluation: {name}", color=f"C{1 + number % 9}"
            )
        axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(path)

    def hint(self) -> str | None:
        if self.kept_best or not self.training:
            return None
        losses = list(self.training.values())
        third = max(1, len(losses) // 3)
        end, middle = fmean(losses[-third:]), fmean(losses[-2 * third : -third] or losses)
        sign = self._overfitting(end)
        if sign:
            return f"The run looks overfitted: {sign}. Add rows, or lower training.num_train_epochs or max_steps."
        falling = self.steps < _SHORT_RUN and end < _STILL_FALLING * middle
        if end > _LEARNT and (falling or self.steps < _FEW_STEPS):
            sign = "the loss was still falling" if falling else "a model has had little time to learn"
            return (
                f"The run looks too short: after {self.steps} step{'s' * (self.steps != 1)} {sign}. "
                "Raise training.num_train_epochs or max_steps, or training.learning_rate."
            )
        return None

    def _overfitting(self, end: float) -> str | None:
        """Only rows that come round again can be learnt by heart."""
        if self.epochs <= 1 or (last := self.held_out.get(self.steps)) is None:
            return None
        step, best = min(self.held_out.items(), key=lambda entry: entry[1])
        if last > _ROSE * best + _NOISE and end < last:
            return f"the evaluation loss rose from {best:.3g} at step {step} to {last:.3g}"
        if last > max(2 * end, end + _GAP):
            return f"the loss is {end:.3g} on the training rows, but {last:.3g} in evaluation"
        return None

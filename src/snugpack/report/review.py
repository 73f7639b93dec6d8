"""What ``snugpack train`` shows of a run: an overview before it, and afterwards how it went."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from snugpack.data.samples import Splits
from snugpack.errors import first_line
from snugpack.files import replacing
from snugpack.notices import logger
from snugpack.report.before_after import BeforeAndAfter
from snugpack.report.curves import Curves
from snugpack.report.overview import data_overview, overview
from snugpack.report.screens import plan_lines
from snugpack.settings.recipe import Recipe
from snugpack.trainer import Trainer
from snugpack.trainer.resuming import is_sharded

PICTURE = "loss.png"
_SUMMED_UP = ("form", "skipped_rows", "sources")


class Review(TrainerCallback):
    """Make it before ``trainer.train``, while the model has its first weights. No process waits for another here.

    ``answers`` has the model answer a few prompts, and ``hints`` reads the loss curve for advice.
    """

    def __init__(self, recipe: Recipe, data: Splits, trainer: Trainer, *, answers: bool, hints: bool) -> None:
        self._recipe, self._data, self._trainer, self._hints = recipe, data, trainer, hints
        self._answers: BeforeAndAfter | None = None
        self._trained = sum(  # ZeRO-3 leaves an empty tensor in a weight's place
            getattr(weight, "ds_numel", weight.numel()) for weight in trainer.model.parameters() if weight.requires_grad
        )
        trainer.add_callback(self)
        whole = not is_sharded(trainer)  # or one process cannot answer alone
        count = recipe.generate.before_and_after
        if count and whole and answers and trainer.is_world_process_zero():
            with _optional("The answers before and after"):
                self._answers = BeforeAndAfter(data, trainer, count)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        course = overview(self._recipe, args, state.max_steps, self._trained)
        for line in plan_lines(self._recipe, self._data, course):
            logger.info(line)

    def after(self, folder: Path) -> dict[str, Any]:
        """Draw the loss into ``folder``, and return what joins the run's summary."""
        summary = {name: value for name, value in data_overview(self._data).items() if name in _SUMMED_UP}
        if self._data.trained_too:
            summary["eval_rows_trained_on"] = sum(map(len, self._data.trained_too.values()))
        if not self._trainer.is_world_process_zero():
            return summary
        curves = Curves.of(
            self._trainer.state, kept_best=self._trainer.args.load_best_model_at_end, sets=self._data.held
        )
        if curves.training:
            with _optional("The picture of the loss"):
                with replacing(folder / PICTURE) as draft:
                    curves.draw(draft)
                summary["loss_curve"] = str(folder / PICTURE)
        if self._answers is not None:
            with _optional("The answers before and after"):
                answers = self._answers.compared()
                if answers:
                    summary |= {"answers_to": self._asked(self._answers.held_out), "answers": answers}
        if self._hints and curves.hint():
            summary["hint"] = curves.hint()
        return summary

    def _asked(self, held_out: bool) -> str:
        if not held_out:
            return "prompts that were trained on. For unseen ones, set data.eval_share=0.1 or data.eval"
        return "prompts of data.eval" if self._recipe.data.streaming else "held-out prompts"  # a stream may hold them


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """No run is lost over what it only shows."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{what} cannot be shown: {first_line(error)}")

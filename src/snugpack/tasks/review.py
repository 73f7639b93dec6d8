"""What ``snugpack train`` shows of a run: an overview before it, and afterwards how it went."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from snugpack.data.held_out import named_sets
from snugpack.data.reading import Stream
from snugpack.files import replacing
from snugpack.notices import logger
from snugpack.report.curves import Curves
from snugpack.report.terminal import first_line, spelt
from snugpack.settings.recipe import Recipe
from snugpack.tasks.before_after import BeforeAndAfter
from snugpack.tasks.job import Job
from snugpack.tasks.overview import data_overview, overview
from snugpack.trainer import Trainer

PICTURE = "loss.png"


class Review(TrainerCallback):
    """Make it before ``trainer.train``, while the model has its first weights. No process waits for another here."""

    def __init__(self, recipe: Recipe, job: Job, trainer: Trainer) -> None:
        self._recipe, self._job, self._trainer = recipe, job, trainer
        self._answers: BeforeAndAfter | None = None
        self._trained = sum(  # ZeRO-3 leaves an empty tensor in a weight's place
            getattr(weight, "ds_numel", weight.numel()) for weight in job.model.parameters() if weight.requires_grad
        )
        trainer.add_callback(self)
        whole = not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)  # or one process cannot answer alone
        count = recipe.generate.before_and_after
        if count and whole and recipe.task in ("sft", "dpo") and trainer.is_world_process_zero():
            with _optional("The answers before and after"):
                self._answers = BeforeAndAfter(job, trainer, count)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        shown = data_overview(self._job.facts) | overview(self._recipe, args, state.max_steps, self._trained)
        for name, value in shown.items():
            logger.info(f"{name.replace('_', ' ').capitalize()}: {spelt(value).removesuffix('.')}.")

    def after(self, folder: Path) -> dict[str, Any]:
        """Draw the loss into ``folder``, and return what joins the run's summary."""
        job, summary = self._job, dict[str, Any]()
        skipped = job.train.reading.findings.bad if isinstance(job.train, Stream) else job.facts.get("skipped_rows")
        if skipped:
            summary["skipped_rows"] = skipped
        if sources := job.facts.get("sources"):
            summary["sources"] = sources
        if not self._trainer.is_world_process_zero():
            return summary
        curves = Curves.of(
            self._trainer.state, kept_best=self._trainer.args.load_best_model_at_end, sets=named_sets(job.eval)
        )
        if curves.training:
            with _optional("The picture of the loss"):
                with replacing(folder / PICTURE) as draft:
                    curves.draw(draft)
                summary["loss_curve"] = str(folder / PICTURE)
        if self._answers is not None:
            with _optional("The answers before and after"):
                if answers := self._answers.compared():
                    summary |= {"answers_to": _asked(self._answers.held_out), "answers": answers}
        # A diffusion loss follows the noise that each step draws, and says little of what has been learnt.
        if self._recipe.task != "diffusion" and (hint := curves.hint()):
            summary["hint"] = hint
        return summary


def _asked(held_out: bool) -> str:
    if held_out:
        return "held-out prompts"
    return "prompts that were trained on. For unseen ones, set data.eval_share=0.1 or data.eval"


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """No run is lost over what it only shows."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{what} cannot be shown: {first_line(error)}")

"""From a recipe to a trainer, with the refusals that every command that trains has in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.settings.recipe import Recipe
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.job import Job, find_task
from snugpack.trainer import Trainer
from snugpack.trainer.early_stopping import early_stopping_defaults
from snugpack.trainer.engine import is_out_of_memory
from snugpack.trainer.remedies import remedies_for_weights


def run_arguments(recipe: Recipe) -> TrainingArguments:
    early = early_stopping_defaults(recipe.training) if recipe.early_stopping.patience else {}
    return training_arguments(recipe, find_task(recipe).defaults(recipe) | early)


def check_evaluation(recipe: Recipe, args: TrainingArguments, job: Job) -> None:
    if job.eval is None and args.eval_strategy != "no":
        key = "early_stopping.patience" if recipe.early_stopping.patience else "training.eval_strategy"
        raise SnugpackError(f"{key} needs samples to evaluate. Set data.eval or data.eval_share.")


def build_trainer(recipe: Recipe, args: TrainingArguments, job: Job) -> Trainer:
    try:
        return job.trainer(
            model=job.model,
            args=args,
            train_dataset=job.train,
            eval_dataset=job.eval,
            processing_class=job.tokenizer,
            callbacks=list(job.callbacks),
            packing=recipe.packing,
            _objective=job.objective,
        )
    except (ValueError, ImportError, RuntimeError) as error:  # the stock checks of options, such as report_to
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise SnugpackError(" ".join(str(error).split())) from None


@contextmanager
def weights_must_fit(recipe: Recipe) -> Iterator[None]:
    """Passes see to their own memory, so what runs out here is the room for the model."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SnugpackError(
            "Out of memory outside any pass: the weights and optimiser state alone do not fit. "
            + remedies_for_weights(recipe)
        ) from None

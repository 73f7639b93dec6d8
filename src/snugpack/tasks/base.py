"""What ``train``, ``plan``, ``verify``, ``eval`` and ``bench`` all go through."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

from torch import nn
from transformers import set_seed

from snugpack.data.samples import Splits
from snugpack.errors import SnugpackError
from snugpack.report.page import Preview
from snugpack.run.note import Identity
from snugpack.runner import Planner
from snugpack.runner.memory import is_out_of_memory
from snugpack.runner.remedies import remedies_for_weights
from snugpack.settings.recipe import Recipe
from snugpack.tasks import TASKS
from snugpack.trainer import Trainer
from snugpack.trainer.arguments import training_arguments
from snugpack.trainer.early_stopping import early_stopping_defaults
from snugpack.trainer.order import first_epoch


class Task(ABC):
    """One recipe's run. ``data``, ``planner`` and ``model`` are made when they are first asked for."""

    takes_liger: ClassVar[bool] = False  # whether Liger's layers are used by default, on a card
    answers_prompts: ClassVar[bool] = False  # whether a run shows a few answers from before and after
    has_telling_loss: ClassVar[bool] = True  # whether the training loss shows how the run went

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        early = early_stopping_defaults(recipe.training) if recipe.early_stopping.patience else {}
        self.args = training_arguments(recipe, self.defaults(recipe) | early, liger=self.takes_liger)

    # What each task says.

    @classmethod
    def defaults(cls, recipe: Recipe) -> dict[str, Any]:
        """Return the task's own values for ``training.*`` keys that the user has not set."""
        return {}

    @abstractmethod
    def read_data(self) -> Splits:
        """Read and check the data. No weights are loaded."""

    @abstractmethod
    def make_planner(self) -> Planner:
        """Return the planner, which holds the loss. The data has been read."""

    @abstractmethod
    def load_model(self) -> nn.Module:
        """Return the model to train. The data has been read."""

    @abstractmethod
    def preview(self) -> Preview:
        """Plan the run without loading weights."""

    def check_resumed(self, first: Identity, saved: Path) -> None:  # noqa: B027
        """Refuse to go on with the run in ``saved``, for what can be told before the data is read."""

    def make_trainer(self, **options: Any) -> Trainer:
        return Trainer(**options)

    def finish(self, trainer: Trainer, folder: Path) -> dict[str, Any]:
        """Return what joins the run's summary. Every process calls this, after the model has been saved."""
        return {}

    # What the commands use.

    @cached_property
    def data(self) -> Splits:
        return self.read_data()

    @cached_property
    def planner(self) -> Planner:
        _ = self.data  # a loss may depend on what the data holds
        return self.make_planner()

    @cached_property
    def model(self) -> Any:
        _ = self.data  # a fault in the data shows before any weights are loaded
        set_seed(self.args.seed)  # for weights that start at random
        return self.load_model()

    def first_epoch(self) -> list[Sequence[int]]:
        """Return the rows of each step, as the trainer will draw them."""
        steps = first_epoch(self.data.train, self.planner, self.args)
        if not steps:
            raise SnugpackError("training.dataloader_drop_last leaves no step: there are fewer samples than one batch.")
        return steps

    def check_evaluation(self) -> None:
        if not self.data.held and self.args.eval_strategy != "no":
            key = "early_stopping.patience" if self.recipe.early_stopping.patience else "training.eval_strategy"
            raise SnugpackError(f"{key} needs samples to evaluate. Set data.eval or data.eval_share.")

    def trainer(self) -> Trainer:
        options = {"model": self.model, "train_dataset": self.data.train, "eval_dataset": self.data.eval_dataset}
        options |= {"args": self.args, "packing": self.recipe.packing, "_planner": self.planner}
        try:
            return self.make_trainer(**options)
        except (ValueError, ImportError, RuntimeError) as error:  # the stock checks of options, such as report_to
            if isinstance(error, RuntimeError) and "install" not in str(error):
                raise
            raise SnugpackError(" ".join(str(error).split())) from None


def task_class(name: str) -> type[Task]:
    return resolve_name(TASKS[name])


def find_task(recipe: Recipe) -> Task:
    return task_class(recipe.task)(recipe)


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

"""What a task hands to the commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from rich.console import RenderableType
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from snugpack.objective import Objective
from snugpack.settings.recipe import Recipe
from snugpack.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that ``snugpack train`` gives the trainer."""

    model: nn.Module
    objective: Objective
    train: Any
    eval: Any = None  # a data set, or several by name
    tokenizer: Any = None
    facts: Mapping[str, Any] = field(default_factory=dict)  # what reading the data found
    callbacks: Sequence[TrainerCallback] = ()
    trainer: Callable[..., Trainer] = Trainer
    # Runs on every process after the model has been saved to the folder. What it returns joins the run's summary.
    finish: Callable[[Trainer, Path], dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What ``snugpack plan`` shows: as JSON, in the terminal, and as a page."""

    summary: dict[str, Any]
    screen: RenderableType
    page: Callable[[], str]


class Task(Protocol):
    """The shape of a module in this package."""

    def defaults(self, recipe: Recipe) -> dict[str, Any]:
        """The task's own values for ``training.*`` keys that the user has not set."""

    def preview(self, recipe: Recipe, args: TrainingArguments) -> Preview:
        """Plan the run without loading weights."""

    def job(self, recipe: Recipe, args: TrainingArguments) -> Job:
        """Read and check the data, then load the model."""


def find_task(recipe: Recipe) -> Task:
    return cast(Task, import_module(f"snugpack.tasks.{recipe.task}"))

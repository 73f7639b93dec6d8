"""What a loss has to say. Planning, layouts and the running of passes are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.cpu.layers import cpu_kernels
from snugpack.attach.hooks import has_output_hooks
from snugpack.attach.model import stock_model
from snugpack.data.parser import Parser
from snugpack.layouts.base import Layout
from snugpack.notices import say_once
from snugpack.plan.order import sort_rows
from snugpack.plan.padding import without_padding
from snugpack.plan.planner import Pass, Step
from snugpack.plan.prefixes import Prefixes
from snugpack.plan.sample import Sample
from snugpack.probe import Capabilities
from snugpack.settings.packing import Weighting


@dataclass(frozen=True)
class Outcome:
    """A pass's share of the step's loss and metrics, which add up over passes and processes.

    ``outputs`` is for a caller that wants a result for each path, by the path's number in the step. The results
    of a path that several passes serve are joined in order. ``returned`` has the model's own output for each pass,
    if the caller wants that whole.
    """

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    returned: list[Any] = field(default_factory=list)

    def by_path(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return the outputs in the order of the step's paths. That of a path with nothing to predict is empty."""
        nothing = self.loss.new_zeros(0).requires_grad_(torch.is_grad_enabled())
        count = sum(len(sample.paths) for sample in samples)
        return [self.outputs.get(number, nothing) for number in range(count)]


class Loss(ABC):
    """A subclass needs only ``compute``. The defaults are those of a causal language model."""

    causal: ClassVar[bool] = True  # whether tokens see only earlier ones; encoders share no prefixes
    token_labels: ClassVar[bool] = True  # whether a row has a label for each token, or one for all
    weighting: ClassVar[Weighting] = "token"  # unless the user chooses
    whole_samples: ClassVar[bool] = False  # whether a sample's paths must meet in one pass
    needs_views: ClassVar[bool] = False  # whether paths hide tokens, which only a forest can do
    backward_later: ClassVar[bool] = False  # whether the caller keeps the outputs' graph
    allows_dropout: ClassVar[bool] = True  # False if ``attached`` switches it off
    can_split: ClassVar[bool] = True  # whether processes can share a pass, as they can if ``head`` calls the model
    is_stock = False  # whether the stock trainer computes the same from the same rows, padded

    def parse(self, row: Any, parser: Parser) -> Sequence[Any]:
        """Return what ``samples`` is given of a data set's row."""
        return parser(row)

    def samples(self, rows: Sequence[Any], *, epoch: int, training: bool) -> Sequence[Sample]:
        """Return the step's samples, with whatever is drawn anew each epoch."""
        return rows

    def sorted_rows(self, count: int, read: Callable[[Sequence[int]], Iterable[Any]]) -> Prefixes:
        """Return the tree that ``order=grouped`` walks: by pictures, then by tokens. ``read`` gives numbered rows."""

        def keys(numbers: Sequence[int]) -> Iterator[np.ndarray]:
            for row in read(numbers):
                path = without_padding(max(row.paths, key=len))
                pictures = np.array([int(picture.digest[:7], 16) for picture in path.pictures], dtype=np.int32)
                yield np.concatenate([pictures, path.tokens], dtype=np.int32)

        return sort_rows(count, keys)

    def weights(self, step: Step, weighting: Weighting) -> tuple[np.ndarray, int | None]:
        """Return the weight of each sample's supervised tokens; and their count, if the loss is a mean over them."""
        counts = np.array([sum(len(path.at) for path in sample.paths) for sample in step.samples], dtype=np.int64)
        if weighting == "sample":
            return 1 / np.maximum(counts * np.count_nonzero(counts), 1), None
        return np.full(len(counts), 1 / max(counts.sum(), 1)), int(counts.sum()) if self.causal else None

    def prepare(self, found: Capabilities) -> None:
        """Take what ``compute`` needs from the probe. This is called before each step."""
        self.head = found.head

    def layout(self, found: Capabilities) -> Layout:
        return found.layout

    def differences(self, model: nn.Module) -> list[str]:
        """Return how this differs from what the model would compute by itself. It is asked after ``prepare``."""
        head = stock_model(model).get_output_embeddings()
        if head is not None and has_output_hooks(head):
            return ["The model's head has hooks, which expect a padded batch"]
        return []

    @property
    def every_token(self) -> bool:
        """Whether tokens count that no prediction depends on. It is asked after ``prepare``."""
        return False

    def arrange(self, passes: Sequence[Pass], step: Step) -> Sequence[Pass]:
        """Return the planned passes in the order, and as often, as they have to run."""
        return passes

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        """Return what must hold from a pass's forward to the end of its backward."""
        # A checkpointed layer has to run again as it first did, which it would not after the block.
        return nullcontext() if self.backward_later else cpu_kernels(model)

    @abstractmethod
    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        """Call the wrapped ``model`` exactly once. A filler has no samples, and must give a gradient of zero.

        A kept prefix may have no predictions. Its loss still has to depend on the model's output.
        """


def say_differences(differences: list[str]) -> None:
    for difference in differences:
        say_once(f"{difference}. Passes differ from the stock run in that; snugpack.packed does not.")

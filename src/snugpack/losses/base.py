"""What a loss on tokens has to say. Planning, layouts and the running of passes are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from snugpack.attach.findings import found
from snugpack.attach.head_probe import probe_head
from snugpack.attach.layout import Layout
from snugpack.attach.model import output_hooks, stock_model
from snugpack.attach.probe import probe
from snugpack.data.samples import Parser
from snugpack.plan.order import sort_rows
from snugpack.plan.planner import Pass, Step
from snugpack.plan.prefixes import Prefixes, sort_keys
from snugpack.plan.sample import Sample
from snugpack.settings.packing import Weighting


@dataclass(frozen=True)
class Outcome:
    """A pass's share of the step's loss and metrics, which add up over passes and processes.

    ``outputs`` is for a caller that wants a result for each path, by the path's number in the step. The results
    of a path that several passes serve are joined in order.
    """

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)


class Loss(ABC):
    """A subclass needs only ``compute``. The defaults are those of a causal language model."""

    causal: ClassVar[bool] = True  # whether tokens see only earlier ones; encoders share no prefixes
    token_labels: ClassVar[bool] = True  # whether a row has a label for each token, or one for all
    weighting: ClassVar[Weighting] = "token"  # unless the user chooses
    whole_samples: ClassVar[bool] = False  # whether a sample's paths must meet in one pass
    needs_views: ClassVar[bool] = False  # whether paths hide tokens, which only a forest can do
    backward_later: ClassVar[bool] = False  # whether the caller keeps the outputs' graph
    is_stock = False  # whether the stock trainer computes the same from the same rows, padded

    def parse(self, row: Any, parser: Parser) -> Sequence[Any]:
        """What ``samples`` is given of a data set's row."""
        return parser(row)

    def samples(self, rows: Sequence[Any], *, epoch: int, training: bool) -> Sequence[Sample]:
        """The step's samples, with whatever is drawn anew each epoch."""
        return rows

    def sorted_rows(self, count: int, read: Callable[[Sequence[int]], Iterable[Any]], depth: int | None) -> Prefixes:
        """The tree that ``order=grouped`` walks: by pictures, and then by tokens. ``read`` gives rows by their numbers.

        With a ``depth``, only that many tokens of each row's first path count.
        """

        def keys(numbers: Sequence[int]) -> Iterator[np.ndarray]:
            for row in read(numbers):
                path = row.paths[0] if depth else max(row.paths, key=len)
                pictures = np.array([int(picture.digest[:7], 16) for picture in path.pictures], dtype=np.int32)
                yield np.concatenate([pictures, path.tokens[:depth]], dtype=np.int32)

        return sort_keys(list(keys(range(count)))) if depth else sort_rows(count, keys)

    def weights(self, step: Step, weighting: Weighting) -> tuple[np.ndarray, int | None]:
        """For each sample, the weight of its supervised tokens; and their count, if the loss is a mean over them."""
        counts = np.array([sum(len(path.at) for path in sample.paths) for sample in step.samples], dtype=np.int64)
        if weighting == "sample":
            return 1 / np.maximum(counts * np.count_nonzero(counts), 1), None
        return np.full(len(counts), 1 / max(counts.sum(), 1)), int(counts.sum()) if self.causal else None

    def find_layout(self, model: nn.Module) -> Layout:
        return found(model, probe, causal=self.causal)

    def prepare(self, model: nn.Module) -> None:
        """Look at the wrapped model on its device, before any pass."""
        self.head = found(model, probe_head, causal=self.causal)

    def differences(self, model: nn.Module) -> list[str]:
        """How this differs from what the model would compute by itself. It is asked after ``prepare``."""
        head = stock_model(model).get_output_embeddings()
        return ["The model's head has hooks, which expect a padded batch"] * (
            head is not None and output_hooks(head) > 0
        )

    @property
    def every_token(self) -> bool:
        """Whether tokens count that no prediction depends on. It is asked after ``prepare``."""
        return False

    def arrange(self, passes: Sequence[Pass], step: Step) -> Sequence[Pass]:
        """The planned passes in the order, and as often, as they have to run."""
        return passes

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        """Whatever must hold from a pass's forward to the end of its backward."""
        return nullcontext()

    @abstractmethod
    def compute(self, model: nn.Module, inputs: dict[str, Any], one_pass: Pass) -> Outcome:
        """Exactly one call of the wrapped ``model``. A filler has no samples, and must give a gradient of zero.

        A kept prefix may have no predictions. Its loss still has to depend on the model's output.
        """

"""A task's evaluation: one mean over all held-out tokens, whatever the batch size and the number of processes.

The stock trainer gives the mean of its batches' means, and ``snugpack.Trainer`` has to give the same in its stead.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from snugpack.attach.model import replaced
from snugpack.plan.sample import IGNORE
from snugpack.runner import Runner
from snugpack.trainer.tally import Tally

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer


class Means:
    """Takes this process's batches of one data set, in order. Losses that weigh samples alike count samples."""

    def __init__(self, trainer: "Trainer", rows: Any) -> None:
        self._trainer, self._rows, self._budget = trainer, rows, trainer.budget
        self._sums, self._batches = Tally(), 0

    def add(self, runner: Runner, batch: Any) -> Tensor:
        """Return the batch's own loss. A process without a row of its own still computes, since others may wait."""
        trainer, planner, loss = self._trainer, runner.planner, runner.loss
        own = trainer.feed.samples(batch, first=self._next_own_rows())
        by_token = hasattr(planner, "weighting") and "token" in (planner.weighting, loss.weighting)
        with replaced(planner, "weighting", "token") if by_token else nullcontext():
            budget = self._budget or trainer.feed.measure(self._rows).ceiling
            result = runner.evaluate(own or trainer.feed.samples(batch), budget)
        self._budget, count = result.budget, len(own)
        if by_token:
            count = sum(len(path.at) for one in loss.samples(own, epoch=0, training=False) for path in one.paths)
        self._add(count, loss=result.outcome.loss, **result.outcome.metrics)
        return result.outcome.loss.to(trainer.args.device)

    def without_repeats(self, padded: dict[str, Any]) -> dict[str, Any]:
        """Take the labels from the rows that only fill up a padded batch."""
        labels = padded["labels"].clone()
        labels[self._next_own_rows() :] = IGNORE
        return padded | {"labels": labels}

    def add_stock(self, loss: Tensor, padded: dict[str, Any]) -> None:
        """Count the stock trainer's loss of a padded batch."""
        labels, args = padded["labels"].to(loss.device), self._trainer.args
        count = (labels[:, 1:] != IGNORE).sum() if labels.dim() > 1 else (labels != IGNORE).sum()
        if self._trainer.model_accepts_loss_kwargs and args.average_tokens_across_devices:  # it divided by this
            count = self._trainer.accelerator.reduce(count.float(), "mean")
        self._add(float(count), loss=loss)

    def take(self) -> dict[str, float]:
        """All processes call this together."""
        return self._sums.take_means()

    def _add(self, count: float, **means: Any) -> None:
        if count:
            self._sums.add(steps=count, **{name: mean * count for name, mean in means.items()})

    def _next_own_rows(self) -> int:
        """Accelerate fills up the last batches with rows from the start."""
        args = self._trainer.args
        before = (self._batches * args.world_size + args.process_index) * args.eval_batch_size
        self._batches += 1
        return max(0, len(self._rows) - before)


@contextmanager
def plain_loss(trainer: "Trainer") -> Iterator[None]:
    """Label smoothing and a router's balancing loss steer training, and are no part of how well the model predicts."""
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer, "label_smoother", None))
        for module in trainer.model.modules():
            config = vars(module).get("config")
            if getattr(config, "output_router_logits", False):
                stack.enter_context(replaced(config, "output_router_logits", False))
        yield

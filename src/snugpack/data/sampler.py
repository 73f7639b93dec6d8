"""Superbatches for a training loop of your own."""

from collections.abc import Hashable, Iterator, Sequence

from torch.utils.data import Sampler

from snugpack.plan.superbatches import Leftovers, superbatches


class SuperbatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that yields the passes of ``superbatches``, which takes the same arguments.

    A pass holds one size, so the default collation works. ``shares`` tells how the passes add up to steps::

        sampler.set_epoch(epoch)
        for batch, (weight, ends_step) in zip(loader, sampler.shares()):
            (weight * mean_loss(batch)).backward()
            if ends_step:
                optimizer.step()
                optimizer.zero_grad()
    """

    def __init__(
        self,
        sizes: Sequence[Hashable],
        batch_size: int,
        *,
        seed: int = 0,
        leftovers: Leftovers = "mix",
        budget: int | None = None,
    ) -> None:
        self._sizes, self._batch_size = sizes, batch_size
        self._seed, self._leftovers, self._budget = seed, leftovers, budget
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Plan that epoch. Call it before each one, or the same order repeats."""
        self._steps = superbatches(
            self._sizes, self._batch_size, seed=self._seed, epoch=epoch, leftovers=self._leftovers, budget=self._budget
        )

    def shares(self) -> list[tuple[float, bool]]:
        """For each pass, the weight of its mean loss and whether it ends a step.

        Every image weighs the same, so the weights of a short last step add up to less than 1.
        """
        full = sum(map(len, self._steps[0])) if self._steps else 0
        return [(len(one) / full, one is step[-1]) for step in self._steps for one in step]

    def __iter__(self) -> Iterator[list[int]]:
        return (one for step in self._steps for one in step)

    def __len__(self) -> int:
        return sum(map(len, self._steps))

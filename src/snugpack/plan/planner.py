"""A step of samples into this process's passes, in any layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from snugpack.plan.batches import Batch, Forest
from snugpack.plan.copies import copies_apart
from snugpack.plan.cuts import Cut, cut_padded
from snugpack.plan.deal import cost_of, deal_by_cost, deal_paths
from snugpack.plan.gain import Prices
from snugpack.plan.keeping import walk_paths, walk_samples
from snugpack.plan.parts import build_parts
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import Sample, TokenPath


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimiser update, or one evaluation batch. Every process holds the same samples, in the same order."""

    samples: Sequence[Any]
    budget: int
    epoch: int = 0
    process: int = 0
    processes: int = 1
    training: bool = True
    micro_batch: int | None = None  # the samples that the stock trainer would pad together
    dropout: bool = False  # whether the model draws random numbers, so that copies of a path must not merge
    unkept: str | None = None  # why no prefix may be kept from pass to pass, whatever the model allows
    prices: Prices | None = None  # by which it is dealt to processes. Without them, tokens are counted

    def for_groups(self, size: int) -> "Step":
        """Return the step as it is for groups of processes, each of which acts as one with all their budgets."""
        groups = max(1, self.processes // size)
        return replace(self, budget=self.budget * size, process=self.process // size, processes=groups)


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """One process's part of a step. Counts are in the budget's unit."""

    passes: Sequence[Any]
    real: int  # what this process's samples hold
    computed: int  # what its passes hold
    padded: float | None = None  # what the stock trainer would compute instead
    supervised: int | None = None  # the step's supervised tokens, if the loss is a mean over those
    advice: str | None = None  # if the budget costs the step much

    def for_member(self, member: int, size: int) -> "StepPlan":
        """All processes of a group have its passes. Their counts add up to its own."""
        real, computed = ((count + size - 1 - member) // size for count in (self.real, self.computed))
        return replace(self, real=real, computed=computed, padded=self.padded and self.padded / size)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A batch, and for each of its paths: the number in the step, the sample, and the weight of a supervised token.

    A pass that ``keeps`` is a prefix of the deeper ones that follow it, and goes backward after them. Its paths are
    those that predict something in it, which may be none.
    """

    layout: Any  # which has built the batch, and puts it to the model
    batch: Batch
    paths: Sequence[TokenPath]
    weights: np.ndarray
    numbers: Sequence[int] = ()  # a filler has none
    samples: Sequence[Sample] = ()
    note: Any = None  # a loss's own
    level: int = 0  # how many prefixes are kept while it runs
    keeps: bool = False

    @property
    def token_weights(self) -> np.ndarray:
        """The weight of each supervised token, path after path."""
        return np.repeat(self.weights, np.array([len(path.at) for path in self.paths], dtype=np.int64))

    @property
    def prediction_weights(self) -> np.ndarray:
        """The same for the batch's predictions, each of which may serve several paths."""
        predictions = self.batch.predictions
        return np.bincount(predictions.slots, self.token_weights, len(predictions.at))

    @property
    def held(self) -> int:
        """The tokens in memory while it runs: its own, and the kept ones."""
        return self.batch.computed + (len(self.batch.earlier) if isinstance(self.batch, Forest) else 0)


class Costs(Protocol):
    """What planning needs of a layout."""

    @property
    def mode(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def shares(self) -> bool: ...

    def cost(self, paths: Sequence[TokenPath]) -> int: ...

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]: ...

    def group(
        self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None
    ) -> list[list[int]]: ...

    def build(self, paths: Sequence[TokenPath], share: bool) -> Batch: ...


def plan_step(
    step: Step,
    layout: Costs,
    weights: np.ndarray,
    *,
    whole_samples: bool = False,
    keep: bool = False,
    whole_paths: bool = False,
) -> StepPlan:
    """``weights`` has one entry for each sample. A path over the budget gets a pass to itself.

    With ``whole_samples``, a sample's paths share a pass. If they cannot, each gets its own, one after the other.
    With ``keep``, which needs a forest, prefixes are kept from pass to pass where that saves enough.
    Sharing also leaves out what no prediction depends on, such as each sample's last token, unless ``whole_paths``.
    """
    given = [path for sample in step.samples for path in sample.paths]
    owners = np.repeat(np.arange(len(step.samples)), [len(sample.paths) for sample in step.samples])
    paths = copies_apart(given) if layout.shares and step.dropout else given
    if layout.shares and not whole_paths:
        paths = [path.needed() for path in paths]
    own, cuts = (_cut_samples if whole_samples else _cut_paths)(step, layout, paths)

    def make(batch: Batch, numbers: list[int], served: list[TokenPath], level: int = 0, keeps: bool = False) -> Pass:
        samples, shares = [step.samples[owner] for owner in owners[numbers]], weights[owners[numbers]]
        return Pass(
            layout=layout,
            batch=batch,
            paths=served,
            weights=shares,
            numbers=numbers,
            samples=samples,
            level=level,
            keeps=keeps,
        )

    passes = []
    for members, share in cuts:
        chosen = [paths[number] for number in members]
        passes.append(make(layout.build(chosen, share), members, chosen))
    if keep and layout.shares and len(passes) > 1:
        # Keeping takes more passes, and on CUDA a slower kernel than a flat pass has.
        limit = (0.92 if layout.device == "cuda" else 0.96) * sum(one.batch.computed for one in passes)
        live = sorted(number for members, _ in cuts for number in members)
        walked = _walk(layout, paths, live, step.budget, limit, owners if whole_samples else None)
        passes = [make(*one) for one in walked] or passes
    # A stock trainer gives a chat one row, even if its template gives each turn a path. Pairs and gists have two.
    apart = whole_samples or any(path.views for path in given)
    stock = given if apart else [max(sample.paths, key=len) for sample in step.samples]
    rows = (step.micro_batch or len(stock)) * (len(stock) // max(1, len(step.samples)) if whole_samples else 1)
    return StepPlan(
        passes=passes,
        real=sum(len(given[number]) for number in own if apart or given[number] is stock[owners[number]]),
        computed=sum(one.batch.computed for one in passes),
        padded=sum(cut.tokens for cut in cut_padded(stock, 1 << 62, rows=rows)) / step.processes,
    )


def _walk(
    layout: Costs, paths: Sequence[TokenPath], live: list[int], budget: int, limit: float, owners: np.ndarray | None
) -> list[tuple[Batch, list[int], list[TokenPath], int, bool]]:
    """The passes of a walk over the ``live`` paths, or none unless they come to fewer tokens than ``limit``."""
    chosen = [paths[number] for number in live]
    if find_prefixes(chosen).cost() >= limit:
        return []
    budget = max(budget, *map(len, chosen))  # a longer path takes that much memory in any case
    if owners is None:
        parts = walk_paths(chosen, budget)
    else:
        parts = walk_samples([[paths[n] for n in own] for _, own in groupby(live, owners.__getitem__)], budget)
    whole = layout.build(chosen, True)
    assert isinstance(whole, Forest)
    walked: list[tuple[Batch, list[int], list[TokenPath], int, bool]] = [
        (forest, [live[member] for member in members], served, part.level, part.keeps)
        for part, (forest, members, served) in zip(parts, build_parts(whole, chosen, parts), strict=True)
    ]
    return walked if sum(one[0].computed for one in walked) < limit else []


_Cuts = tuple[list[int], list[tuple[list[int], bool]]]
"""This process's paths; and for each pass, its paths and whether they share prefixes."""


def _cut_paths(step: Step, layout: Costs, paths: Sequence[TokenPath]) -> _Cuts:
    if layout.mode == "off":
        size = -(-len(paths) // step.processes)
        own = list(range(len(paths))[step.process * size :][:size])
    else:
        own = deal_paths(paths, step.processes, share=layout.shares, prices=step.prices)[step.process]
    live = [number for number in own if len(paths[number])]
    cuts = layout.cut([paths[number] for number in live], step.budget, step.micro_batch)
    return own, [([live[member] for member in cut.members], cut.share) for cut in cuts]


def _cut_samples(step: Step, layout: Costs, paths: Sequence[TokenPath]) -> _Cuts:
    edges = np.cumsum([0, *(len(sample.paths) for sample in step.samples)]).tolist()
    numbers = list(map(range, edges, edges[1:]))
    samples = [[paths[number] for number in span] for span in numbers]
    costs = [layout.cost(sample) for sample in samples]
    is_priced = step.prices is not None and step.processes > 1
    work = [cost_of(sample, step.prices, share=layout.shares) for sample in samples] if is_priced else costs
    own = deal_by_cost(work, step.processes)[step.process]
    fitting = [index for index in own if costs[index] <= step.budget]
    groups = layout.group([samples[index] for index in fitting], step.budget, step.micro_batch)
    cuts = [[number for member in group for number in numbers[fitting[member]]] for group in groups]
    cuts += [[number] for index in own if costs[index] > step.budget for number in numbers[index]]
    return [number for index in own for number in numbers[index]], [(cut, layout.shares) for cut in cuts]

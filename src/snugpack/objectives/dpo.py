"""Direct preference optimisation, with each pair's prompt computed once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from snugpack.attention.call import send, stock_model
from snugpack.data.collate import row_paths
from snugpack.errors import SnugpackError
from snugpack.objectives.protocol import Outcome, Step, Work
from snugpack.objectives.text import TextObjective
from snugpack.plan.bins import fewest_bins
from snugpack.plan.deal import deal_by_cost
from snugpack.plan.forest import Layout
from snugpack.plan.passes import Cut, cut_padded
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import Path, Sample
from snugpack.settings.packing import Packing


@dataclass(frozen=True)
class Pair:
    paths: Sample  # chosen, rejected
    reference: float  # the reference model's log-probability of the chosen answer, less that of the rejected


@dataclass(frozen=True)
class PairPass:
    """Whole ``pairs``, or one of the three passes of a pair that does not fit in one.

    Those are: ``score`` the rejected answer without gradients; train the ``chosen`` one against that score; and train
    the ``rejected`` one with the coefficient that the second pass found. They talk through ``notes``.
    """

    layout: Layout
    paths: Sequence[Path]
    references: np.ndarray
    weight: float  # of each pair
    role: Literal["pairs", "score", "chosen", "rejected", "filler"] = "pairs"
    notes: dict[str, Any] = field(default_factory=dict)


class DpoObjective(TextObjective):
    def __init__(self, packing: Packing, beta: float = 0.1) -> None:
        if packing.weighting == "token":
            raise SnugpackError("packing.weighting=token does not apply to task=dpo, where every pair weighs the same.")
        super().__init__(packing)
        self.beta = beta

    def collate(self, rows: list[Any]) -> list[Pair]:
        return [Pair(tuple(row_paths(row)), row.get("reference", np.nan)) for row in rows]

    def samples(self, collated: Sequence[Pair], *, epoch: int, training: bool) -> Sequence[Sample]:
        return [pair.paths for pair in collated]

    def plan(self, step: Step) -> Work:
        pairs: Sequence[Pair] = step.samples
        paths = [self.trimmed(pair.paths) for pair in pairs]
        costs = [self._cost(own) for own in paths]
        own = deal_by_cost(costs, step.processes)[step.process]
        weight, passes = 1 / max(1, len(pairs)), []
        fitting = [index for index in own if costs[index] <= step.budget]
        for members in self._group([paths[i] for i in fitting], [costs[i] for i in fitting], step):
            chosen = [fitting[member] for member in members]
            together = [path for index in chosen for path in paths[index]]
            references = np.array([pairs[index].reference for index in chosen])
            passes.append(PairPass(self._layout(together), together, references, weight))
        for index in sorted(set(own) - set(fitting)):
            good, bad = paths[index]
            # Sharded processes must all go backward as often as forward, so there the score keeps its graph.
            notes = {"graph": step.training and step.processes > 1}
            reference = np.array([pairs[index].reference])
            passes.append(PairPass(self._layout([bad]), [bad], reference, weight, "score", notes))
            passes.append(PairPass(self._layout([good]), [good], reference, weight, "chosen", notes))
            if step.training:
                passes.append(PairPass(self._layout([bad]), [bad], reference, weight, "rejected", notes))
        whole = [path for pair in pairs for path in pair.paths]
        padded = cut_padded(whole, 1 << 62, rows=2 * (step.micro_batch or len(pairs)))
        return Work(
            passes=passes,
            real=sum(len(path) for index in own for path in pairs[index].paths),
            computed=sum(one.layout.tokens.size for one in passes),
            padded=sum(cut.tokens for cut in padded) / step.processes,
        )

    def filler(self, size: int, largest: int) -> PairPass:  # type: ignore[override]
        worst = super().filler(size, largest)
        return PairPass(worst.layout, worst.paths, np.zeros(0), 0.0, "filler")

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """Dropout is off. Layers stay in training mode, without which they would not be checkpointed."""
        with super().attached(model), _without_dropout(stock_model(model)):
            yield

    def run(self, model: nn.Module, one_pass: PairPass) -> Outcome:  # type: ignore[override]
        role, notes = one_pass.role, one_pass.notes
        with torch.set_grad_enabled(torch.is_grad_enabled() and (role != "score" or notes["graph"])):
            scores = self.scores(model, one_pass.layout, one_pass.paths)
        if role == "score":
            notes["rejected"] = scores.detach()
        if role in ("score", "filler"):
            return Outcome(scores.sum() * 0)
        if role == "rejected":
            return Outcome((notes["coefficient"] * (scores - scores.detach())).sum())
        gaps = scores - notes["rejected"] if role == "chosen" else scores[0::2] - scores[1::2]
        margins = self.beta * (gaps - send(one_pass.references.astype(np.float32), gaps.device))
        weight, settled = one_pass.weight, margins.detach()
        notes["coefficient"] = weight * self.beta * torch.sigmoid(-settled)
        figures = {"reward_margin": weight * settled.sum(), "reward_accuracy": weight * (settled > 0).sum()}
        return Outcome(-weight * nn.functional.logsigmoid(margins).sum(), figures)

    def scores(self, model: nn.Module, layout: Layout, paths: Sequence[Path]) -> Tensor:
        """The log-probability of each path's answer."""
        values = self.reader.logprobs(model, layout)
        parts = values[send(layout.reads.slots, values.device)].split([len(path.at) for path in paths])
        return torch.stack([part.sum() for part in parts])

    def _cost(self, paths: Sequence[Path]) -> int:
        if self.padded:
            return 2 * max(map(len, paths))
        return find_prefixes(paths).cost() if self.shares else sum(map(len, paths))

    def _group(self, pairs: Sequence[Sequence[Path]], costs: Sequence[int], step: Step) -> list[list[int]]:
        if not self.padded:
            return fewest_bins(costs, step.budget)
        return [
            cut.members for cut in self.cut([max(own, key=len) for own in pairs], step.budget // 2, step.micro_batch)
        ]

    def _layout(self, paths: Sequence[Path]) -> Layout:
        return self.lay_out(paths, Cut([], 0, share=self.shares, padded=self.padded))


class Scorer(DpoObjective):
    """Takes a step of pairs through the model only to learn their ``gaps``. Any path may share a pass with any."""

    def plan(self, step: Step) -> Work:
        self._paths = self.trimmed([path for pair in step.samples for path in pair.paths])
        self._scores: dict[Path, Tensor] = {}
        cuts = self.cut(self._paths, step.budget)
        groups = [[self._paths[index] for index in cut.members] for cut in cuts]
        passes = [
            PairPass(self.lay_out(own, cut), own, np.zeros(0), 0.0) for own, cut in zip(groups, cuts, strict=True)
        ]
        return Work(passes=passes, real=sum(map(len, self._paths)), computed=sum(cut.tokens for cut in cuts))

    def run(self, model: nn.Module, one_pass: PairPass) -> Outcome:  # type: ignore[override]
        scores = self.scores(model, one_pass.layout, one_pass.paths)
        self._scores.update(zip(one_pass.paths, scores.cpu(), strict=True))
        return Outcome(scores.sum())

    def gaps(self) -> list[float]:
        """For each pair of the last step, the chosen answer's log-probability less the rejected one's."""
        scores = [self._scores[path] for path in self._paths]
        return [float(good - bad) for good, bad in zip(scores[0::2], scores[1::2], strict=True)]


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    changes: list[tuple[nn.Module, str, Any]] = []
    for module in model.modules():
        if not isinstance(module, GradientCheckpointingLayer):
            changes.append((module, "training", module.training))
        else:
            changes += [(module, n, rate) for n, rate in vars(module).items() if "dropout" in n and type(rate) is float]
    try:
        for module, name, value in changes:
            vars(module)[name] = type(value)(0)
        yield
    finally:
        for module, name, value in changes:
            vars(module)[name] = value

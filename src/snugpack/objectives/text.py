"""Cross-entropy on paths of tokens."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from snugpack.attention.call import device_of, embedding_rows, stock_model
from snugpack.data.collate import collate_rows, pad_rows
from snugpack.data.lengths import numbered_rows, row_lengths
from snugpack.errors import SnugpackError
from snugpack.objectives.head import Reader, reader_for, router_coefficient
from snugpack.objectives.protocol import Extent, Outcome, Schedule, Step, Work
from snugpack.plan.deal import deal_paths
from snugpack.plan.forest import Layout, pad, plant
from snugpack.plan.order import grouped_steps
from snugpack.plan.passes import Cut, cut_flat, cut_padded, cut_tree
from snugpack.plan.prefixes import sort_keys
from snugpack.plan.sample import Path, Sample
from snugpack.settings.packing import Packing, Weighting

_GROUPING_DEPTH = 1024  # tokens of each sample that order=grouped compares


def default_budget(device: str, longest: int) -> int:
    """The tokens in a pass beyond which this kind of device gets no faster, with room to share the longest sample."""
    return max(2048 if device == "cpu" else 16384, longest + longest // 4)


@dataclass(frozen=True)
class TextPass:
    layout: Layout
    weights: np.ndarray  # one for each of layout.reads
    paths: Sequence[Path]


class TextObjective:
    """A step's samples are ``Sample`` tuples; a subclass may keep others until ``samples`` turns them into those.

    Args:
        weighting: The task's own, for when ``packing.weighting`` is ``None``.
        causal: Whether tokens see only earlier ones. Encoders share no prefixes.
        must_pack: Refuse a model that cannot be packed instead of padding, as paths with views need. Under
            ``mode=off`` each sample then gets a pass to itself.
    """

    unit = "tokens"
    remedies = (
        "These help: training.gradient_checkpointing=true, LoRA (model.lora.rank=16), model.quantize=4bit, "
        "a lower data.max_length with data.too_long=truncate, or a smaller model."
    )

    def __init__(
        self,
        packing: Packing,
        *,
        weighting: Weighting = "token",
        causal: bool = True,
        must_pack: bool = False,
        collator: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self.packing, self.causal, self.must_pack, self.collator = packing, causal, must_pack, collator
        self.weighting = packing.weighting or weighting
        self.model_inputs: Sequence[str] = ()
        # Until `prepare` has seen the model, plans assume one that packs, on a CPU.
        self.padded = packing.mode == "off" and not must_pack
        self.device = "cpu"
        self.every_token = not causal
        self.pad_id = 0
        self.reader: Reader

    def refuse_inputs_of(self, model: nn.Module) -> None:
        """Refuse rows that hold anything else which this model would read, such as pixel_values."""
        self.model_inputs = list(inspect.signature(stock_model(model).forward).parameters)

    def collate(self, rows: list[Any]) -> list[Any]:
        return collate_rows(rows, self.collator, self.model_inputs)

    def pad(self, rows: list[Any]) -> dict[str, Any]:
        """The trainer's default ``data_collator``, for ``predict`` and ``compute_metrics``."""
        return pad_rows(rows, self.pad_id)

    def samples(self, collated: Sequence[Any], *, epoch: int, training: bool) -> Sequence[Sample]:
        return collated

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        if self.packing.order != "grouped":
            return None
        if not hasattr(dataset, "__len__"):
            raise SnugpackError("packing.order=grouped has to sort all samples, so it cannot be used with a stream.")
        keys = [row[0][0].tokens[:_GROUPING_DEPTH].astype(np.int32) for row in self._rows(dataset)]
        steps = partial(grouped_steps, sort_keys(keys), size, seed=seed)
        return lambda epoch: steps(epoch=epoch)

    def prepare(self, model: nn.Module) -> None:
        self.reader = reader_for(model, causal=self.causal, packed=self.must_pack or self.packing.mode != "off")
        stock = stock_model(model)
        if self.must_pack and (obstacle := self.reader.fit.obstacle):
            raise SnugpackError(f"This task has to mask attention, and {type(stock).__name__}'s cannot be: {obstacle}.")
        self.padded = self.reader.fit.obstacle is not None
        self.device = device_of(model).type
        # A balancing loss counts every token of every sample, so then none is merged or left out.
        self.every_token = not self.causal or router_coefficient(model) > 0
        pad_id = getattr(stock.config.get_text_config(), "pad_token_id", None)
        self.pad_id = pad_id if isinstance(pad_id, int) and 0 <= pad_id < embedding_rows(model) else 0

    def extent(self, dataset: Any, device: str) -> Extent:
        """A data set may offer ``lengths`` (each row's longest path) and ``where(index)`` to save the reading."""
        lengths = dataset.lengths if hasattr(dataset, "lengths") else row_lengths(dataset)
        if lengths is None:
            lengths = [max(len(path) for sample in row for path in sample) for row in self._rows(dataset)]
        if not len(lengths):
            return Extent(largest=1, where="the stream", ceiling=default_budget(device, 1))
        index = int(np.argmax(lengths))
        where = dataset.where(index) if hasattr(dataset, "where") else f"row {index} of the data set"
        largest = int(lengths[index])
        return Extent(largest=largest, where=where, ceiling=default_budget(device, largest))

    def plan(self, step: Step) -> Work:
        samples = self.samples(step.samples, epoch=step.epoch, training=step.training)
        whole = [path for sample in samples for path in sample]
        longest = max(map(len, whole), default=0)
        if self.packing.budget is not None and longest > self.packing.budget:
            raise SnugpackError(
                f"A sample has {longest:,} tokens, over packing.budget={self.packing.budget}. Raise it."
            )
        paths, weights = self.trimmed(whole), self._path_weights(samples)
        if self.packing.mode == "off":
            size = -(-len(paths) // step.processes)
            own = list(range(len(paths))[step.process * size :][:size])
        else:
            own = deal_paths(paths, step.processes, share=self.shares)[step.process]
        live = [index for index in own if len(paths[index])]
        passes = []
        for cut in self.cut([paths[index] for index in live], step.budget, step.micro_batch):
            members = [live[member] for member in cut.members]
            chosen = [paths[index] for index in members]
            layout = self.lay_out(chosen, cut)
            shares = np.repeat(weights[members], [len(path.at) for path in chosen])
            passes.append(TextPass(layout, np.bincount(layout.reads.slots, shares, len(layout.reads.at)), chosen))
        padded = cut_padded(whole, 1 << 62, rows=step.micro_batch or len(whole))
        return Work(
            passes=passes,
            real=sum(len(whole[index]) for index in own),
            computed=sum(one.layout.tokens.size for one in passes),
            padded=sum(cut.tokens for cut in padded) / step.processes,
            supervised=sum(len(path.at) for path in whole) if self.weighting == "token" else None,
        )

    @property
    def shares(self) -> bool:
        return self.packing.mode in ("auto", "tree") and not self.padded and not self.every_token

    def trimmed(self, paths: Sequence[Path]) -> list[Path]:
        """A forest leaves out what no prediction depends on, such as each sample's last token."""
        return [path.needed() for path in paths] if self.shares else list(paths)

    def cut(self, paths: Sequence[Path], budget: int, micro_batch: int | None = None) -> list[Cut]:
        """Cut trimmed, non-empty paths into passes."""
        if self.padded:
            return cut_padded(paths, budget, rows=(micro_batch or len(paths)) if self.packing.mode == "off" else None)
        if self.packing.mode == "off":
            return [Cut([index], len(path)) for index, path in enumerate(paths)]
        if not self.shares:
            return cut_flat(paths, budget)
        # On CUDA a flat pass needs no gather at all, which is worth about a tenth of the step.
        worth = 0.0 if self.packing.mode == "tree" else 0.12 if self.device == "cuda" else 0.005
        return cut_tree(paths, budget, least_saving=worth)

    def lay_out(self, paths: Sequence[Path], cut: Cut) -> Layout:
        return pad(paths, self.pad_id) if cut.padded else plant(paths, share=cut.share)

    def filler(self, size: int, largest: int) -> TextPass:
        """Samples of the greatest length, supervised throughout, that share only their first token."""
        length = max(2, min(size, largest))
        lengths = [length] * max(1, size // length)
        if size > length and size % length > 1 and not self.padded:
            lengths.append(size % length)
        rng = np.random.default_rng(0)
        paths = [Path.causal(np.r_[0, rng.integers(self.reader.vocabulary // 2 + 1, size=n - 1)]) for n in lengths]
        layout = self.lay_out(paths, Cut([], size, share=self.shares, padded=self.padded))
        return TextPass(layout, np.zeros(len(layout.reads.at)), paths)

    def attached(self, model: nn.Module) -> AbstractContextManager[object]:
        return self.reader.fit.attached(model)

    def run(self, model: nn.Module, one_pass: TextPass) -> Outcome:
        return Outcome(self.reader.loss(model, one_pass.layout, one_pass.weights))

    def _path_weights(self, samples: Sequence[Sample]) -> np.ndarray:
        """The weight of each supervised token, for every path. Over the step they add up to 1, or to 0."""
        counts = np.array([sum(len(path.at) for path in sample) for sample in samples], dtype=np.int64)
        divisors = (
            counts * np.count_nonzero(counts) if self.weighting == "sample" else np.full_like(counts, counts.sum())
        )
        return np.repeat(1 / np.maximum(divisors, 1), [len(sample) for sample in samples])

    def _rows(self, dataset: Any) -> Iterator[Sequence[Sample]]:
        """The samples of each row."""
        for index, row in numbered_rows(dataset):
            try:
                yield self.samples(self.collate([row]), epoch=0, training=True)
            except SnugpackError as error:
                raise SnugpackError(f"Row {index} of the data set: {error}") from None

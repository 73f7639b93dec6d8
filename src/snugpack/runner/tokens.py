"""The planner of any loss on tokens."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from snugpack.attach.model import (
    check_ids,
    device_of,
    embedding_rows,
    is_sharded,
    padding_id,
    refuse_unsupported,
    stock_model,
)
from snugpack.attention.group import sequence_group
from snugpack.data.lengths import numbered_rows, row_lengths
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.padded import AsGivenLayout, PaddedLayout, SingleLayout
from snugpack.layouts.split import SplitLayout, splitting_obstacle
from snugpack.losses.base import Loss
from snugpack.notices import logger, say_once
from snugpack.plan.advice import budget_advice, data_advice
from snugpack.plan.copies import copies_apart
from snugpack.plan.costs import UNLIMITED, default_budget
from snugpack.plan.deal import compile_dealing
from snugpack.plan.gain import Prices
from snugpack.plan.order import grouped_steps
from snugpack.plan.padding import needs_padding, without_padding
from snugpack.plan.planner import Pass, Step, StepPlan, plan_step
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import PADDING, Sample, TokenPath, longest_path
from snugpack.probe import Capabilities, probe
from snugpack.probe.keeping import DROPS_LAYERS, PICTURES, Keeping, drops_layers
from snugpack.runner.planner import BudgetBounds, Planner, Schedule
from snugpack.runner.prices import prices_of
from snugpack.settings.packing import Packing
from snugpack.vision.passes import PicturePasses
from snugpack.vision.processor import PictureProcessor, picture_tensors
from snugpack.vision.tower import Vision, picture_token


class TokenPlanner(Planner):
    """Until ``fit`` has seen the model, plans assume a forest."""

    unit = "tokens"

    def __init__(self, loss: Loss, packing: Packing, processor: PictureProcessor | None = None) -> None:
        if packing.order == "grouped" and not loss.causal:
            raise SnugpackError("packing.order=grouped gains nothing: an encoder cannot share prefixes. Remove it.")
        super().__init__(loss, packing)
        self.parser = replace(self.parser, processor=processor)
        self.weighting = packing.weighting or loss.weighting
        self._pads = packing.mode == "off" and not loss.needs_views
        self.layout: Layout = (PaddedLayout if self._pads else ForestLayout)(causal=loss.causal, mode=packing.mode)
        self.keeping = Keeping()
        self.prices: Prices | None = None  # by which steps are dealt to several processes
        self._spread = packing.sequence_parallel  # a pass holds so many budgets
        self._found: Capabilities | None = None
        self._announced = ""  # the layout's name, which an evaluation after training need not repeat
        self._specimens: list[TokenPath] = []  # paths with the data's smallest picture, and with its largest

    # The data.

    def read_inputs_of(self, model: nn.Module) -> None:
        """From now on, refuse rows that hold anything else which this model would read, such as audio."""
        stock = stock_model(model)
        token = picture_token(stock.config) if self.loss.causal else None
        inputs = list(inspect.signature(stock.forward).parameters)
        self.parser = replace(self.parser, model_inputs=inputs, picture_token=token)

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        if self.packing.order != "grouped":
            return None
        if not hasattr(dataset, "__len__"):
            raise SnugpackError("packing.order=grouped has to sort all samples, so it cannot be used with a stream.")

        def read(numbers: Sequence[int]) -> Iterator[Any]:
            return (self.parse([row])[0] for _, row in numbered_rows(dataset, numbers))

        tree = self.loss.sorted_rows(len(dataset), read)
        return lambda epoch: grouped_steps(tree, size, seed=seed, epoch=epoch)

    def advice(self, dataset: Any, *, size: int, processes: int, sequential: bool) -> list[str]:
        """Rows are read as they are stored, since a collator may draw random numbers."""
        can_share = self.loss.causal and (self.layout.packs or self.packing.mode == "off")
        if not (can_share and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            return []
        read = getattr(dataset, "paths", lambda index: [_stored_tokens(dataset[index])])
        with torch.random.fork_rng([]):
            return data_advice(
                read,
                len(dataset),
                self.packing,
                size=size,
                processes=max(1, processes // self._spread),
                sequential=sequential,
            )

    def largest(self, samples: Sequence[Any]) -> int:
        return self._per_process(longest_path(sample for sample in samples if isinstance(sample, Sample)))

    def _per_process(self, tokens: int) -> int:
        return -(-tokens // self._spread)

    def _measure(self, dataset: Any, device: str) -> BudgetBounds:
        """A data set may offer ``lengths`` (each row's longest path) and ``where(index)`` to save the reading."""
        lengths = dataset.lengths if hasattr(dataset, "lengths") else row_lengths(dataset, self.parser)
        if not len(lengths):
            return BudgetBounds(largest=1, where="the stream", ceiling=default_budget(device, 1))
        index = int(np.argmax(lengths))
        longest = int(lengths[index])
        largest = self._per_process(longest)
        where = dataset.where(index) if hasattr(dataset, "where") else f"row {index} of the data set"
        ceiling = default_budget(device, largest)
        if isinstance(dataset, Store):
            whole = _ceiling_for_whole_samples(dataset, ceiling * self._spread, pairs=self.loss.whole_samples)
            ceiling = self._per_process(whole)
            self._specimens = self._specimens or dataset.picture_paths()
        elif self.parser.picture_token is not None:  # the longest row is taken to have the largest picture
            self.expect_pictures_of(self.parse([dataset[index]]))
        return BudgetBounds(largest=largest, longest=longest, where=where, ceiling=ceiling)

    def expect_pictures_of(self, samples: Sequence[Sample]) -> None:
        """The first picture settles the layout. ``bounds`` finds it, or else a step does, as in a stream."""
        if self.parser.takes_pictures and not self._specimens:
            self._specimens = [without_padding(path) for sample in samples for path in sample.paths if path.pictures][
                :1
            ]

    # The model.

    def fit(self, model: nn.Module) -> None:
        refuse_unsupported(model)
        loss, name = self.loss, type(stock_model(model)).__name__
        self._found = found = probe(model, causal=loss.causal)
        loss.prepare(found)
        layout = PaddedLayout(causal=loss.causal, pad_id=padding_id(model)) if self._pads else loss.layout(found)
        if layout.obstacle and loss.needs_views:
            raise SnugpackError(f"This task has to mask attention, and {name}'s cannot be: {layout.obstacle}.")
        layout = replace(layout, mode=self.packing.mode, device=device_of(model).type, every_token=loss.every_token)
        if self._specimens:
            self.layout, self.keeping = self._with_pictures(found, layout), Keeping(PICTURES)
        else:
            self.layout, self.keeping = layout, found.keeping if layout.shares else Keeping()
        if self._spread > 1:
            self._check_splitting(has_layerdrop=drops_layers(model))
            self.layout = SplitLayout(**vars(self.layout), members=sequence_group(self._spread))
        self._announce_layout(name)
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > self._spread:
            self.prices = self.prices or prices_of(stock_model(model), causal=loss.causal)
            compile_dealing()

    def foresee(self, layout: Layout, keeping: Keeping) -> None:
        """Plan without a model, as if ``fit`` had found these."""
        if not self._pads:
            self.layout = replace(layout, mode=self.packing.mode)
        self.keeping = keeping
        self._check_splitting(has_layerdrop=keeping.obstacle == DROPS_LAYERS)

    def _check_splitting(self, *, has_layerdrop: bool) -> None:
        obstacle = PICTURES if self._specimens else splitting_obstacle(self.layout)
        obstacle = DROPS_LAYERS if has_layerdrop else obstacle
        if self._spread > 1 and obstacle:
            raise SnugpackError(f"packing.sequence_parallel={self._spread} cannot apply: {obstacle}. Remove it.")

    def _with_pictures(self, found: Capabilities, layout: Layout) -> Layout:
        """Pictures may need another layout than text."""
        specimen, sharded = self._specimens[0], is_sharded(found.model)
        load = partial(picture_tensors, processor=self.parser.processor)
        layout = found.picture_layout(layout, specimen, load)
        if not isinstance(layout, SingleLayout):
            stand_in = specimen if sharded else None
            return replace(layout, pictures=PicturePasses(Vision(found.model), load, layout.shares, stand_in))
        if sharded:
            name = type(stock_model(found.model)).__name__
            raise SnugpackError(f"{name} cannot train on pictures under FSDP or DeepSpeed: {layout.obstacle}.")
        return replace(layout, pictures=PicturePasses(None, load))

    def _announce_layout(self, model_name: str) -> None:
        layout = self.layout
        if layout.obstacle and not layout.packs:
            passes = "length-sorted padded passes" if layout.name == "padded" else "passes of one sample"
            say_once(
                f"{model_name} cannot be packed: {layout.obstacle}. "
                f"It trains in {passes} instead, with the same result."
            )
        elif layout.name != self._announced:
            logger.debug(f"Layout: {layout.name}{f', since {layout.obstacle}' if layout.obstacle else ''}.")
        self._announced = layout.name

    # The passes.

    def plan(self, step: Step) -> StepPlan:
        loss = self.loss
        samples = loss.samples(step.samples, epoch=step.epoch, training=step.training)
        self.expect_pictures_of(samples)
        if self._found is not None and self._specimens and self.layout.pictures is None:
            self.fit(self._found.model)
        samples, layout = self._settle_padding(samples)
        self._check(samples)
        step = replace(step, samples=samples)
        weights, supervised = loss.weights(step, self.weighting)
        obstacle = self.keeping.obstacle_for(longest_path(samples)) or step.unkept
        of_groups = replace(step.for_groups(self._spread), prices=self.prices)
        plan = plan_step(of_groups, layout, weights, whole_samples=loss.whole_samples, keep=not obstacle)
        passes = loss.arrange(plan.passes, step)
        computed = sum(one.batch.computed for one in passes)
        advice = budget_advice(of_groups, layout, plan.passes, computed, obstacle, loss.whole_samples, self._spread)
        plan = replace(plan, passes=passes, computed=computed, supervised=supervised, advice=advice)
        return plan.for_member(step.process % self._spread, self._spread)

    def plan_call(self, found: Capabilities, call: PaddedCall) -> StepPlan | None:
        """Plan a backbone's padded call. Return ``None`` if there is too little to gain, or raise ``Unpackable``."""
        layout = found.picture_call_layout(call) if call.pictures else found.call_layout
        layout = replace(layout, mode=self.packing.mode, device=call.device.type, every_token=not call.can_merge)
        layout, paths = layout.for_call(call)
        if call.pictures:
            layout = layout.beside_pictures(paths)
        layout.check_marks(call.columns)
        if layout.shares and call.has_dropout:
            paths = copies_apart(paths)

        cost = find_prefixes(paths).cost() if layout.shares else sum(map(len, paths))
        budget = self.packing.budget or UNLIMITED
        least_saving = layout.least_saving() if layout.mode == "auto" else 0
        saves_tokens = cost < (1 - least_saving) * call.mask.size
        saves_pictures = call.pictures is not None and call.pictures.repeats
        if not (saves_tokens or saves_pictures or cost > budget):
            return None
        if budget < UNLIMITED and torch.distributed.is_initialized():
            say_once("With several processes, snugpack.packed keeps each call whole, whatever packing.budget is.")
            budget = UNLIMITED
        step = Step(samples=[Sample((path,)) for path in paths], budget=budget)
        return plan_step(step, layout, np.zeros(len(paths)), whole_paths=True)

    def filler(self, size: int = 1, largest: int = 1) -> Pass:
        assert self._found is not None
        layout, longest = self.layout, (min(size, largest) - 1) * self._spread + 1
        size *= self._spread
        if layout.pictures is not None and size > 1:
            paths = layout.pictures.worst_paths(self._specimens[-1], partial(layout.worst_lengths, size), longest)
        else:
            rows, config = embedding_rows(self._found.model), stock_model(self._found.model).config.get_text_config()
            vocabulary = min(rows, getattr(config, "vocab_size", rows))  # a model may read more tokens than it writes
            paths = layout.worst_paths(size, max(1 + self.loss.causal, longest), vocabulary)
        return Pass(layout=layout, batch=layout.build(paths, layout.shares), paths=paths, weights=np.zeros(len(paths)))

    def kept_bytes(self, largest: int) -> int:
        return self.keeping.token_bytes * largest

    def _settle_padding(self, samples: Sequence[Sample]) -> tuple[Sequence[Sample], Layout]:
        """Leave out the padding that rows have kept if it changes nothing. Otherwise the stock model computes it."""
        padded = [path for sample in samples for path in sample.paths if PADDING in path.columns]
        if not padded:
            return samples, self.layout
        assert self._found is not None
        if not any(map(needs_padding, padded)) and self._found.ignores_left_padding:
            return [replace(one, paths=tuple(map(without_padding, one.paths))) for one in samples], self.layout
        if self._spread > 1:
            raise SnugpackError("Under packing.sequence_parallel, pad rows on the right, with the label -100.")
        say_once(
            "The padding of some rows changes the stock result, so their steps compute it too. To save that work, "
            "pad on the right and give padding the label -100."
        )
        pictures = self.layout.pictures
        if pictures is not None and is_sharded(self._found.model):
            raise SnugpackError("Under FSDP or DeepSpeed, pad rows with pictures on the right, with the label -100.")
        layout = AsGivenLayout(causal=self.loss.causal, pictures=pictures and PicturePasses(None, pictures.load))
        return samples, layout.set_like(self.layout)

    def _check(self, samples: Sequence[Sample]) -> None:
        budget = self.packing.budget or UNLIMITED
        for index, sample in enumerate(samples):
            longest = max(len(without_padding(path)) for path in sample.paths)
            if self._per_process(longest) > budget:
                raise SnugpackError(
                    f"Sample {index} has {longest:,} tokens, over packing.budget={budget}. "
                    f"Raise it.{self.to_fit(longest, budget)}"
                )
        if self._found is not None and samples:
            model = self._found.model
            ids = np.concatenate([path.tokens for sample in samples for path in sample.paths])
            if self.layout.pictures is not None:  # Gemma 3's placeholder has no embedding
                ids = ids[ids != picture_token(stock_model(model).config)]
            check_ids(ids, embedding_rows(model), "input_ids")


def _ceiling_for_whole_samples(rows: Store, ceiling: int, *, pairs: bool) -> int:
    """A chat with a path for each turn should fit in one pass. So should every pair, or it takes a third forward."""
    lengths = rows.lengths
    ceiling = max(ceiling, find_prefixes(rows.paths(int(np.argmax(lengths)))).cost())
    for row in np.argsort(-lengths).tolist() if pairs else ():
        if 2 * lengths[row] <= ceiling:
            break
        ceiling = max(ceiling, find_prefixes(rows.paths(row)).cost())
    return ceiling


def _stored_tokens(row: Any) -> TokenPath:
    """Return an empty path for a row whose ids do not tell what it shares."""
    if not isinstance(row, Mapping) or row.get("pixel_values") is not None:
        return TokenPath.causal([])
    ids, mask = (row.get(name, ()) for name in ("input_ids", "attention_mask"))
    ids, mask = (np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x) for x in (ids, mask))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        return TokenPath.causal([])
    return TokenPath.causal(ids[mask != 0] if mask.shape == ids.shape else ids)

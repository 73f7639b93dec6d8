"""The objective of any loss on tokens."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from snugpack.attach.cpu.layers import cpu_kernels
from snugpack.attach.forest import ForestLayout
from snugpack.attach.keeping import PICTURES, Keeping, OpenPrefixes, find_keeping
from snugpack.attach.layout import Layout, PaddedLayout
from snugpack.attach.model import check_ids, device_of, embedding_rows, padding_id, refuse_unsupported, stock_model
from snugpack.attach.pictures.choice import choose_picture_passes
from snugpack.attach.pictures.passes import PicturePasses
from snugpack.attach.pictures.vision import picture_token
from snugpack.attention.rule import Unpackable
from snugpack.data.lengths import numbered_rows, row_lengths
from snugpack.data.pictures.processor import PictureProcessor, picture_tensors
from snugpack.data.samples import Parser
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, Outcome
from snugpack.notices import logger, say_once
from snugpack.objective.base import BudgetBounds, Schedule
from snugpack.objective.bounds import token_bounds
from snugpack.plan.advice import budget_advice
from snugpack.plan.order import grouped_steps
from snugpack.plan.planner import Pass, Step, StepPlan, plan_step
from snugpack.plan.sample import Sample, TokenPath, longest_path
from snugpack.settings.packing import Packing


class TokenObjective:
    """Joins a loss to the planner and a layout. Until ``prepare`` has seen the model, plans assume a forest."""

    unit = "tokens"
    grouping_depth: int | None = None  # the tokens that order=grouped compares; all, unless a checkpoint says otherwise

    def __init__(
        self, loss: Loss, packing: Packing, device: str = "cpu", *, processor: PictureProcessor | None = None
    ) -> None:
        if packing.order == "grouped" and not loss.causal:
            raise SnugpackError("packing.order=grouped gains nothing: an encoder cannot share prefixes. Remove it.")
        self.loss, self.packing, self.processor = loss, packing, processor
        self.weighting = packing.weighting or loss.weighting
        self.parser = Parser(causal=loss.causal, token_labels=loss.token_labels, processor=processor)
        kind = PaddedLayout if packing.mode == "off" and not loss.needs_views else ForestLayout
        self.layout: Layout = kind(causal=loss.causal, mode=packing.mode, device=device)
        self.keeping, self._prefixes = Keeping(), OpenPrefixes()
        self.unkept: str | None = None  # why this run keeps no prefix, whatever the model allows
        self._model: nn.Module | None = None
        self._announced = ""  # the layout's name, which an evaluation after training need not repeat
        self._pictures: PicturePasses | None = None
        self._specimens: list[TokenPath] = []  # paths with the data's smallest picture, and with its largest

    def read_inputs_of(self, model: nn.Module) -> None:
        """From now on, refuse rows that hold anything else which this model would read, such as audio."""
        stock = stock_model(model)
        token = picture_token(stock.config) if self.loss.causal else None
        inputs = list(inspect.signature(stock.forward).parameters)
        self.parser = replace(self.parser, model_inputs=inputs, picture_token=token)

    def collate(self, rows: list[Any]) -> list[Any]:
        return [sample for row in rows for sample in self.loss.parse(row, self.parser)]

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        if self.packing.order != "grouped":
            return None
        if not hasattr(dataset, "__len__"):
            raise SnugpackError("packing.order=grouped has to sort all samples, so it cannot be used with a stream.")

        def read(numbers: Sequence[int]) -> Iterator[Any]:
            return (self.collate([row])[0] for _, row in numbered_rows(dataset, numbers))

        steps = partial(grouped_steps, self.loss.sorted_rows(len(dataset), read, self.grouping_depth), size, seed=seed)
        return lambda epoch: steps(epoch=epoch)

    def prepare(self, model: nn.Module) -> None:
        refuse_unsupported(model)
        loss, name = self.loss, type(stock_model(model)).__name__
        loss.prepare(model)
        if self.packing.mode == "off" and not loss.needs_views:
            layout: Layout = PaddedLayout(causal=loss.causal, pad_id=padding_id(model))
        else:
            layout = loss.find_layout(model)
        if layout.obstacle and loss.needs_views:
            raise SnugpackError(f"This task has to mask attention, and {name}'s cannot be: {layout.obstacle}.")
        device = device_of(model).type
        self.layout = replace(layout, mode=self.packing.mode, device=device, every_token=loss.every_token)
        self.keeping = find_keeping(model, self.layout) if self.layout.shares else Keeping()
        self._model, self._pictures, self._vocabulary = model, None, embedding_rows(model)
        self._settle_layout(model)

    def bounds(self, dataset: Any, device: str) -> BudgetBounds:
        """A data set may offer ``lengths`` (each row's longest path) and ``where(index)`` to save the reading."""
        if (lengths := getattr(dataset, "lengths", None)) is None:
            lengths = row_lengths(dataset, self.parser)
        if self.processor is not None and isinstance(dataset, Store):
            self._specimens = self._specimens or dataset.picture_paths()
        elif self.parser.picture_token is not None and len(lengths):
            # The longest row is taken to have the largest picture.
            self.expect_pictures_of(self.collate([dataset[int(np.argmax(lengths))]]))
        return token_bounds(dataset, lengths, device, pairs=self.loss.whole_samples)

    def expect_pictures_of(self, samples: Sequence[Sample]) -> None:
        """The first picture settles the layout. ``bounds`` finds it, or else a step does, as in a stream."""
        if self.parser.takes_pictures and not self._specimens:
            self._specimens = [path for sample in samples for path in sample.paths if path.pictures][:1]
        if self._specimens and self._pictures is None and self._model is not None:
            self._settle_layout(self._model)

    def plan(self, step: Step) -> StepPlan:
        loss, budget = self.loss, self.packing.budget
        step = replace(step, samples=loss.samples(step.samples, epoch=step.epoch, training=step.training))
        for index, sample in enumerate(step.samples):
            if budget is not None and (longest := max(map(len, sample.paths))) > budget:
                raise SnugpackError(f"Sample {index} has {longest:,} tokens, over packing.budget={budget}. Raise it.")
        self.expect_pictures_of(step.samples)
        weights, supervised = loss.weights(step, self.weighting)
        longest = longest_path(step.samples)
        obstacle = self.keeping.obstacle_for(longest) or self.unkept
        plan = plan_step(step, self.layout, weights, whole_samples=loss.whole_samples, keep=not obstacle)
        passes = loss.arrange(plan.passes, step)
        computed = sum(one.batch.computed for one in passes)
        advice = budget_advice(step, self.layout, plan.passes, computed, obstacle, loss.whole_samples)
        return replace(plan, passes=passes, computed=computed, supervised=supervised, advice=advice)

    def kept_bytes(self, largest: int) -> int:
        return self.keeping.token_bytes * largest

    def filler(self, size: int, largest: int) -> Pass:
        paths = self.layout.worst_paths(size, max(1 + self.loss.causal, min(size, largest)), self._vocabulary)
        if self._pictures is not None and size > 1:
            paths = self._pictures.worst_paths(self._specimens[-1], size, min(size, largest))
        return Pass(batch=self.layout.build(paths, self.layout.shares), paths=paths, weights=np.zeros(len(paths)))

    @contextmanager
    def attached(self, model: nn.Module, one_pass: Pass) -> Iterator[None]:
        later = self.loss.backward_later
        with self._prefixes.seen_by(self.layout, keeps=one_pass.keeps, linked=later) as layout:
            if self._pictures is None:
                attachment = layout.attached(model, one_pass.batch, backward_later=later)
            else:
                attachment = self._pictures.attached(model, one_pass.batch, one_pass.paths, backward_later=later)
            # A checkpointed layer has to run again as it first did, which it would not after this block.
            with nullcontext() if later else cpu_kernels(model), self.loss.attached(model), attachment:
                yield

    def run(self, model: nn.Module, one_pass: Pass) -> Outcome:
        batch, pictures = one_pass.batch, self._pictures
        placeholder = picture_token(stock_model(model).config) if pictures else None  # Gemma 3's has no embedding
        ids = batch.tokens if placeholder is None else batch.tokens[batch.tokens != placeholder]
        check_ids(ids, self._vocabulary, "input_ids")
        try:
            if pictures is None:
                assert not any(path.pictures for path in one_pass.paths), "the objective was given no processor"
                return self.loss.compute(model, self.layout.inputs(batch, device_of(model)), one_pass)
            return self.loss.compute(model, pictures.inputs(model, batch, one_pass.paths), one_pass)
        except Unpackable as reason:
            raise SnugpackError(
                f"These rows cannot be packed: {reason}. Use snugpack.packed with your trainer."
            ) from None

    def _settle_layout(self, model: nn.Module) -> None:
        """Pictures may need another layout than text. Say which one the run has."""
        if self._specimens:
            load = partial(picture_tensors, processor=self.processor)
            self._pictures = choose_picture_passes(model, self.layout, self._specimens[0], load)
            self.layout, self.keeping = self._pictures.layout, Keeping(PICTURES)
        layout = self.layout
        if layout.obstacle and not layout.packs:
            passes = "length-sorted padded passes" if layout.name == "padded" else "passes of one sample"
            say_once(
                f"{type(stock_model(model)).__name__} cannot be packed: {layout.obstacle}. It trains in {passes} "
                "instead, with the same result."
            )
        elif layout.name != self._announced:
            logger.info(f"Layout: {layout.name}{f', since {layout.obstacle}' if layout.obstacle else ''}.")
        self._announced = layout.name

"""Between the stock data loader and a planner: batches into samples, and rows into padded batches."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from snugpack.attach.model import padding_id
from snugpack.data.lengths import row_lengths
from snugpack.data.padding import pad_rows
from snugpack.data.parser import LABELS, MASKS, PARSED, unbatch
from snugpack.errors import SnugpackError
from snugpack.plan.sample import IGNORE, longest_path
from snugpack.private.trainer import collator_without_unused_columns, prepare_inputs
from snugpack.runner import BudgetBounds, Planner
from snugpack.trainer.refusals import refuse_over_max_length
from snugpack.trainer.routing import changes_batches

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer

Collator = Callable[[list[Any]], Any]

_OUR_COLUMNS = (PARSED, "seq_lengths", "rows", *MASKS)
_ROWS = "snugpack_rows"


class _Parcel:
    """Rows in a wrapper that Accelerate neither opens nor copies to the device."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows


def carry_rows(rows: list[Any]) -> dict[str, Any]:
    """Collate the rows of our own tasks, which a padded batch could not hold."""
    return {_ROWS: _Parcel(rows), "count": torch.empty(len(rows), 0)}  # the stock loops count by the first tensor


class _Collated:
    """A user's data set with each row as their collator makes it."""

    def __init__(self, dataset: Any, collator: Collator) -> None:
        self.dataset, self.collator = dataset, collator

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return unbatch(self.collator([self.dataset[index]]))[0]

    @cached_property
    def lengths(self) -> np.ndarray:
        """The collator is left alone if it can be, since it may draw random numbers of its own."""
        first = self.dataset[0] if len(self) else ()
        tokens = first.get("input_ids") if isinstance(first, Mapping) else first
        plain = isinstance(tokens, list | tuple | np.ndarray | torch.Tensor) and not any(map(np.ndim, tokens[:1]))
        return row_lengths(self.dataset if plain else self)


class Feed:
    """A trainer's ``data_collator`` is read at each use, since users may set it at any time.

    ``checks_length`` holds rows to a ``SFTConfig``'s ``max_length``, where nothing has cut them to it.
    """

    def __init__(self, trainer: "Trainer", planner: Planner, *, checks_length: bool) -> None:
        self._trainer, self._planner = trainer, planner
        self._checks_length = checks_length and hasattr(trainer.args, "max_length")
        self._ours: Collator | None = None

    def set_collator(self, collator: Collator) -> None:
        self._trainer.data_collator = self._ours = collator

    @property
    def has_users_collator(self) -> bool:
        return self._trainer.data_collator is not self._ours

    def padder(self, *, known_loss: bool = True, add_labels: bool = True) -> Collator:
        """Return a collator that pads as the stock default would, with the tokenizer's token and on its side."""
        processor, parser = self._trainer.processing_class, self._planner.parser
        tokenizer = getattr(processor, "tokenizer", processor)
        pad_id = getattr(tokenizer, "pad_token_id", None)
        return partial(
            pad_rows,
            pad_id=padding_id(self._trainer.model) if pad_id is None else pad_id,
            parser=parser if known_loss else replace(parser, causal=False),
            left=getattr(tokenizer, "padding_side", None) == "left",
            add_labels=add_labels,
        )

    def kept_columns(self, stock: list[str]) -> list[str]:
        """Our collators read columns that the model does not take. A user's sees what the stock trainer shows it."""
        if self._ours is None:
            return stock
        kept = [name for name in stock if name not in _OUR_COLUMNS]
        return kept if self.has_users_collator else [*kept, *_OUR_COLUMNS]

    def row_collator(self) -> Collator:
        return collator_without_unused_columns(self._trainer)

    def collated(self, dataset: Any) -> Any:
        """Return the data set as the planner has to see it, to measure or sort its rows."""
        users = self.has_users_collator and hasattr(dataset, "__len__")
        return _Collated(dataset, self.row_collator()) if users else dataset

    def measure(self, dataset: Any) -> BudgetBounds:
        with torch.random.fork_rng([]):  # a collator may draw random numbers
            bounds = self._planner.bounds(self.collated(dataset), self._trainer.args.device.type)
        self.check_length(bounds.longest, bounds.where)
        return bounds

    def brings_labels(self) -> bool:
        """Whether labels come from the user. Otherwise our collator makes them, and there is no stock result."""
        trainer = self._trainer
        dataset = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
        if self.has_users_collator or dataset is None or isinstance(dataset, dict):
            return True
        first = dataset[0] if hasattr(dataset, "__len__") else next(iter(dataset))
        return isinstance(first, Mapping) and any(first.get(name) is not None for name in LABELS[:2])

    def samples(self, batch: Any, first: int | None = None) -> list[Any]:
        """Return the samples of the batch, or of its ``first`` rows."""
        if _is_carried(batch):
            rows = batch[_ROWS].rows
        else:
            batch = _prepared(self._trainer, batch) if changes_batches(self._trainer) else batch
            rows = unbatch(batch, self._planner.parser.picture_token)
        samples = self._planner.parse(rows[:first])
        if self._checks_length:  # a stream has not been measured
            self.check_length(longest_path(samples))
        return samples

    def padded(self, batch: Any) -> Any:
        batch = self.padder()(batch[_ROWS].rows) if _is_carried(batch) else batch
        if self._checks_length and isinstance(batch, Mapping) and "attention_mask" in batch:
            self.check_length(int(batch["attention_mask"].sum(-1).max()))
        return batch

    def check_length(self, length: int, where: str = "A row") -> None:
        if self._checks_length:
            refuse_over_max_length(self._trainer.args, length, where)


def _prepared(trainer: "Trainer", batch: Any) -> Any:
    def labels(batch: Any) -> int:
        return int((batch["labels"] != IGNORE).sum()) if "labels" in batch else 0

    before = labels(batch)
    batch = prepare_inputs(trainer, batch)
    if labels(batch) != before:
        raise SnugpackError(
            "Your _prepare_inputs changes which tokens have labels, after the stock Trainer has counted them. "
            "Whole steps cannot repeat that: leave out packing's budget, order and weighting."
        )
    return batch


def _is_carried(batch: Any) -> bool:
    return isinstance(batch, Mapping) and _ROWS in batch

"""Cases as tokens, and the objective that trains on them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from snugpack.data.encode import Part
from snugpack.errors import SnugpackError, logger
from snugpack.gist.case import Case
from snugpack.gist.layout import Layout, Prefix
from snugpack.objectives.protocol import Schedule
from snugpack.objectives.text import TextObjective
from snugpack.plan.order import grouped_steps
from snugpack.plan.prefixes import sort_keys
from snugpack.plan.sample import IGNORE, Ints, Sample
from snugpack.settings.data import Data, TooLong
from snugpack.settings.packing import Packing


@dataclass(frozen=True)
class Limit:
    tokens: int
    source: str


def find_limit(config: Any, data: Data | None = None) -> Limit:
    """The most tokens in a sample, hidden ones included. Past a window, the gists would be out of sight."""
    text = config.get_text_config()
    limits = [Limit(1 << 30, "any model's limit")]
    if positions := getattr(text, "max_position_embeddings", None):
        limits.append(Limit(positions, f"the model's {positions:,} positions"))
    if set(getattr(text, "layer_types", None) or ["unknown"]) != {"full_attention"}:
        windows = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
        limits += [Limit(size, f"the model's attention window of {size:,}") for size in windows if size]
    if data and data.max_length:
        limits.append(Limit(data.max_length, f"data.max_length={data.max_length}"))
    return min(limits, key=lambda limit: limit.tokens)


@dataclass(frozen=True, eq=False, slots=True)
class Row:
    uid: str
    prefix: Prefix
    dialogue: Ints
    answer: Ints
    rewrite: Ints | None  # the documentation's text, if this sample may have to reconstruct it

    @property
    def length(self) -> int:
        rewrite = 0 if self.rewrite is None else 1 + len(self.rewrite)
        return len(self.prefix.tokens) + max(len(self.dialogue) + len(self.answer), rewrite)


class Rows(Sequence[Row]):
    """A data set for the trainer. Only a dialogue's beginning is ever cut, and only if ``too_long`` says so."""

    def __init__(
        self, cases: Sequence[Case], layout: Layout, limit: Limit, too_long: TooLong = "error", *, rewrite: bool = False
    ) -> None:
        if too_long == "split":
            raise SnugpackError(
                "A call cannot be split, so gists do not take data.too_long=split. Use truncate or drop."
            )
        documentations = [case.documentation for case in cases]
        distinct = list(dict.fromkeys(documentations)) if rewrite else []
        rewrites = dict(zip(distinct, layout.answers([one.as_line() for one in distinct]), strict=True))
        prefixes = layout.prefixes(documentations)
        dialogues = layout.dialogues([case.dialogue for case in cases])
        answers = layout.answers([case.answer for case in cases])
        self.cases: list[Case] = []
        self._rows: list[Row] = []
        self.over = 0
        for case, prefix, dialogue, answer in zip(cases, prefixes, dialogues, answers, strict=True):
            row = Row(case.uid, prefix, dialogue, answer, rewrites[case.documentation] if rewrite else None)
            if row.length > limit.tokens:
                self.over += 1
                if too_long == "drop":
                    continue
                row = _shortened(row, case, limit, too_long)
            self.cases.append(case)
            self._rows.append(row)
        if not self._rows:
            raise SnugpackError(f"{cases[0].where} and all other samples are over {limit.source}.")
        if self.over:
            done = "Dropped" if too_long == "drop" else "Cut the dialogue's beginning from"
            logger.warning(f"{done} {self.over:,} of {len(cases):,} samples, which were over {limit.source}.")
        self.lengths = np.array([row.length for row in self._rows])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def where(self, index: int) -> str:
        return self.cases[index].where

    def totals(self) -> dict[str, int]:
        """Without reconstructions, which are drawn anew each epoch."""
        return {
            "samples": len(self),
            "tokens": sum(len(row.prefix.tokens) + len(row.dialogue) + len(row.answer) for row in self._rows),
            "supervised_tokens": sum(len(row.answer) for row in self._rows),
        }

    def parts(self, index: int) -> list[Part]:
        """A sample's tokens and labels, to show."""
        row = self._rows[index]
        unsupervised = np.concatenate([row.prefix.tokens, row.dialogue])
        return [Part(np.append(unsupervised, row.answer), np.append(np.full_like(unsupervised, IGNORE), row.answer))]


def _shortened(row: Row, case: Case, limit: Limit, too_long: TooLong) -> Row:
    least = replace(row, dialogue=row.dialogue[-1:])
    over = f"{case.where}: {row.length:,} tokens, over {limit.source}."
    if least.length > limit.tokens:
        raise SnugpackError(
            f"{over} The documentation alone has {len(row.prefix.tokens):,} and is never cut. "
            "Shorten it, allow more tokens, or set data.too_long=drop."
        )
    if too_long == "error":
        raise SnugpackError(f"{over} Set data.too_long=truncate to cut the dialogue's beginning, or drop.")
    return replace(row, dialogue=row.dialogue[-(limit.tokens - len(row.prefix.tokens) - len(row.answer)) :])


class GistObjective(TextObjective):
    """The mean over a sample's supervised tokens, then over samples. Views do the masking."""

    def __init__(self, packing: Packing, layout: Layout, *, reconstruct: float = 0.0, seed: int = 0) -> None:
        super().__init__(packing, weighting="sample", must_pack=True)
        self.layout, self.reconstruct, self.seed = layout, reconstruct, seed

    def collate(self, rows: list[Any]) -> list[Any]:
        return list(rows)

    def samples(self, collated: Sequence[Row], *, epoch: int, training: bool) -> Sequence[Sample]:
        return [self._sample(row, epoch, training) for row in collated]

    def _sample(self, row: Row, epoch: int, training: bool) -> Sample:
        call = self.layout.path(row.prefix, row.dialogue, row.answer)
        if not training or row.rewrite is None:
            return (call,)
        drawn = random.Random(f"{self.seed} {epoch} {row.uid}").random() < self.reconstruct
        return (call, self.layout.rewrite(row.prefix, row.rewrite)) if drawn else (call,)

    def schedule(self, dataset: Any, size: int, seed: int) -> Schedule | None:
        """Group by whole documentation, not by its first words: a step then mixes functions, alike in every mode."""
        if self.packing.order != "grouped":
            return None
        numbers: dict[Prefix, int] = {}
        keys = [np.append(numbers.setdefault(row.prefix, len(numbers)), row.dialogue[:16]) for row in dataset]
        steps = partial(grouped_steps, sort_keys(keys), size, seed=seed)
        return lambda epoch: steps(epoch=epoch)

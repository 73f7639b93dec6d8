"""Cases as tokens, and the loss that trains on them."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from snugpack.data.samples import Facts, InMemory
from snugpack.data.too_long import LengthPolicy
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.formatter import Formatter, Prefix, offer
from snugpack.layouts.base import Layout
from snugpack.layouts.hybrid import HybridLayout
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.notices import logger
from snugpack.plan.prefixes import Prefixes, sort_keys
from snugpack.plan.sample import Ints, Sample
from snugpack.probe import Capabilities
from snugpack.settings.data import Data, TooLong
from snugpack.settings.packing import Weighting


@dataclass(frozen=True)
class Limit:
    tokens: int
    source: str


def find_limit(config: Any, data: Data | None = None) -> Limit:
    """The most tokens in a sample, hidden ones included. Past a window, the gists would be out of sight."""
    text = config.get_text_config()
    limits = [Limit(1 << 30, "any model's limit")]
    positions = getattr(text, "max_position_embeddings", None)
    if positions:
        limits.append(Limit(positions, f"the model's {positions:,} positions"))
    if set(getattr(text, "layer_types", None) or ["unknown"]) != {"full_attention"}:
        windows = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
        limits += [Limit(size, f"the model's attention window of {size:,}") for size in windows if size]
    if data and data.max_length:
        limits.append(Limit(data.max_length, f"data.max_length={data.max_length}"))
    return min(limits, key=lambda limit: limit.tokens)


@dataclass(frozen=True, eq=False, slots=True)
class TokenizedCase:
    uid: str
    prefix: Prefix
    dialogue: Ints
    answer: Ints
    rewrite: tuple[Ints, Ints] | None  # given and written, if this sample may have to reconstruct a documentation

    def __len__(self) -> int:
        """The positions that it takes. Tools that are on offer together share theirs."""
        return self._after(self.prefix.position)

    @property
    def tokens(self) -> int:
        """The length of its longest path."""
        return self._after(len(self.prefix.tokens))

    def _after(self, prefix: int) -> int:
        return prefix + max(len(self.dialogue) + len(self.answer), sum(map(len, self.rewrite or ())))


class TokenizedCases(InMemory[tuple[Case, TokenizedCase]]):
    """A data set for the trainer. Only a dialogue's beginning is ever cut, and only if ``too_long`` says so."""

    def __init__(
        self,
        cases: Sequence[Case],
        formatter: Formatter,
        limit: Limit,
        too_long: TooLong = "error",
        *,
        rewrite: bool = False,
    ) -> None:
        if too_long == "split":
            raise SnugpackError(
                "A call cannot be split, so gists do not take data.too_long=split. Use truncate or drop."
            )
        every = list(dict.fromkeys(tool.documentation for case in cases for tool in case.tools))
        alone = dict(zip(every, formatter.prefixes(every), strict=True))
        distinct = list(dict.fromkeys(case.tool.documentation for case in cases)) if rewrite else []
        rewrites = dict(zip(distinct, formatter.rewrites(distinct), strict=True))
        offers = [frozenset(alone[tool.documentation] for tool in case.tools) for case in cases]
        together = {some: offer(list(some)) for some in set(offers)}
        prefixes = [together[some] for some in offers]
        dialogues = formatter.dialogues([case.dialogue for case in cases])
        answers = formatter.answers([case.answer for case in cases])
        rows = []
        policy = LengthPolicy(limit.tokens, too_long, limit.source)
        for case, prefix, dialogue, answer in zip(cases, prefixes, dialogues, answers, strict=True):
            row = TokenizedCase(case.uid, prefix, dialogue, answer, rewrites.get(case.tool.documentation))
            try:
                if too_long != "drop" and len(row) > limit.tokens:
                    _check_documentation(row, limit)
                kept = policy.apply([row], _cut_dialogue)
            except SnugpackError as error:
                raise SnugpackError(f"{case.where}: {error}") from None
            rows += [(case, one) for (one,) in kept]
        super().__init__(rows)
        scheme = formatter.scheme
        self.facts = Facts(
            format=f"gist, mode {scheme.mode}{', with names' if scheme.keep_names else ''}", too_long=policy.account
        )
        self.over = policy.account.samples_touched
        if not rows:
            raise SnugpackError(f"{cases[0].where} and all other samples are over {limit.source}.")
        if self.over:
            done = "Dropped" if too_long == "drop" else "Cut the dialogue's beginning from"
            logger.warning(f"{done} {self.over:,} of {len(cases):,} samples, which were over {limit.source}.")

    def __getitem__(self, index: int) -> TokenizedCase:
        return self.rows[index][1]

    @property
    def cases(self) -> list[Case]:
        return [case for case, _ in self.rows]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([row.tokens for row in self])

    def where(self, index: int) -> str:
        return self.rows[index][0].where

    def totals(self) -> dict[str, int]:
        """Reconstructions are not counted, since they are drawn anew each epoch."""
        return {
            "samples": len(self),
            "tokens": sum(len(row.prefix.tokens) + len(row.dialogue) + len(row.answer) for row in self),
            "supervised_tokens": sum(len(row.answer) for row in self),
        }


def _check_documentation(row: TokenizedCase, limit: Limit) -> None:
    if len(replace(row, dialogue=row.dialogue[-1:])) > limit.tokens:
        raise SnugpackError(
            f"{len(row):,} tokens, over {limit.source}. The documentation alone has {row.prefix.position:,} and is "
            "never cut. Shorten it, allow more tokens, or set data.too_long=drop."
        )


def _cut_dialogue(rows: list[TokenizedCase], limit: int) -> list[TokenizedCase]:
    return [replace(row, dialogue=row.dialogue[-(limit - row.prefix.position - len(row.answer)) :]) for row in rows]


class GistLoss(CrossEntropy):
    """The mean over a sample's supervised tokens, then over samples. Views do the masking."""

    weighting: ClassVar[Weighting] = "sample"
    needs_views = True
    is_stock = can_split = False

    def __init__(self, formatter: Formatter, *, reconstruct: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        self.formatter, self.reconstruct, self.seed = formatter, reconstruct, seed

    def layout(self, found: Capabilities) -> Layout:
        layout = found.layout
        return layout.rows if isinstance(layout, HybridLayout) else layout  # nothing can be hidden from a scan

    def parse(self, row: TokenizedCase, parser: Any) -> list[TokenizedCase]:
        return [row]

    def samples(self, rows: Sequence[TokenizedCase], *, epoch: int, training: bool) -> Sequence[Sample]:
        return [self._sample(row, epoch, training) for row in rows]

    def sorted_rows(self, count: int, read: Callable[[Sequence[int]], Iterable[Any]]) -> Prefixes:
        """Group by whole documentation, not by its first words: a step then mixes functions, alike in every mode."""
        numbers: dict[Prefix, int] = {}
        rows = read(range(count))
        return sort_keys([np.append(numbers.setdefault(row.prefix, len(numbers)), row.dialogue[:16]) for row in rows])

    def _sample(self, row: TokenizedCase, epoch: int, training: bool) -> Sample:
        paths = [self.formatter.path(row.prefix, row.dialogue, row.answer)]
        drawn = training and random.Random(f"{self.seed} {epoch} {row.uid}").random() < self.reconstruct
        if drawn and row.rewrite is not None:
            paths.append(self.formatter.path(row.prefix, *row.rewrite))
        return Sample(tuple(paths))


class ChoosingLoss(GistLoss):
    """With names, every token weighs the same. Otherwise the one token that declines would outweigh a call's first."""

    weighting = "token"

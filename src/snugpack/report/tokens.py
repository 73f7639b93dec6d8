"""The plan of a text run, for the terminal and as a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from snugpack.plan.batches import Batch, Padded, build_padded
from snugpack.plan.sample import TokenPath
from snugpack.report.page import render
from snugpack.report.terminal import printable, spelt, summary_table

_MOST_SHOWN = 1500  # characters of one stretch of a sample
_MOST_ROWS = 96  # in the picture of a step
_CARDS_TITLE = "On one card, with the longest sample alone in a pass (estimated, and not checked on a real card):"

_SPREAD = "with training.gradient_checkpointing=true, and packing.sequence_parallel set to that number"


class Box(NamedTuple):
    row: int
    start: int
    width: int
    kind: str  # prompt, supervised or padding


@dataclass(frozen=True, kw_only=True)
class TokenReport:
    name: str
    summary: dict[str, Any]
    where: str
    sample: list[list[tuple[str, bool]]]  # for each path, its text and whether that is supervised
    lengths: np.ndarray
    step: Sequence[TokenPath]
    micro_batch: int
    passes: Sequence[Batch]

    def screen(self) -> Group:
        """Brackets mark supervised text as well as colour does, for output that goes to a file."""
        parts: list[Any] = [Text(printable(f"{self.where}, with supervised tokens in ⟦brackets⟧:"), "bold")]
        for path in self._sample():
            parts += [Text.assemble(*((f"⟦{text}⟧", "black on green") if flag else text for text, flag in path)), ""]
        parts.append(summary_table(self._table()))
        rows = self._cards()
        if rows:
            cards = Table(*rows[0], box=None, pad_edge=False)
            for row in rows[1:]:
                cards.add_row(*row)
            parts += ["", Text(_CARDS_TITLE, "bold"), cards]
        return Group(*parts)

    def page(self) -> str:
        low, high = int(self.lengths.min()), int(self.lengths.max())
        width = -(-(high - low + 1) // 40)
        counts = np.bincount((self.lengths - low) // width)
        batches = [
            build_padded(self.step[n : n + self.micro_batch]) for n in range(0, len(self.step), self.micro_batch)
        ]
        columns = max(batch.tokens.shape[1] for batch in batches)
        pictures = {"Padded": batches, "Packed": self.passes}
        return render(
            "tokens.html",
            name=self.name,
            table=self._table(),
            cards=self._cards(),
            cards_title=_CARDS_TITLE,
            where=self.where,
            sample=self._sample(),
            bars=[(low + n * width, low + (n + 1) * width - 1, int(count)) for n, count in enumerate(counts)],
            tallest=int(counts.max()),
            columns=columns,
            pictures=[
                (title, sum(batch.computed for batch in passes), len(passes), _boxes(passes, columns))
                for title, passes in pictures.items()
            ],
        )

    def _table(self) -> dict[str, Any]:
        table = {"steps an epoch" if name == "steps" else name: value for name, value in self.summary.items()}
        memory = table.pop("memory", None)
        if memory:
            table["memory"] = f"about {memory['expected_gb']:.1f} GB; {memory['least_gb']:.1f} GB at the least budget"
            if "pictures" in table:
                table["memory"] += ". What the vision tower computes comes on top, here and below"
            needs = memory.get("for_the_longest", ())
            if any(need["cards"] != 1 for need in needs):
                table["the longest sample needs"] = "\n".join([*map(_cards_of, needs), _SPREAD])
        computed = table.pop("computed_tokens")
        names = {"off": "padded", "flat": "flat", "tree": "as a tree"}
        if table["layout"] == "rows":
            names |= {"flat": "without padding", "tree": "with shared prefixes"}
        elif table["layout"] != "forest" and computed["flat"] == computed["tree"] != table["tokens"]:
            names = {"off": "padded", "flat": "sorted by length"}
        for mode, name in names.items():
            ratio = max(1, computed["off"]) / max(1, computed[mode])
            saving = "" if mode == "off" else f" ({ratio:.2f}x fewer)" if ratio >= 1 else f" ({1 / ratio:.2f}x more)"
            table[f"computed {name}"] = f"{computed[mode]:,} tokens an epoch{saving}"
        gain = table.pop("predicted_speedup", None)
        if gain:
            table["gain on a card"] = (
                f"about {gain:.2f}x, by counted multiplications, against a trainer that already leaves out padding"
            )
        return table

    def _cards(self) -> list[list[str]]:
        """Return the rows of a table, headings first."""
        ways = self.summary.get("memory", {}).get("on_a_card")
        if not ways:
            return []
        rows = [["training", "checkpointing", "needs", *(f"{size} GB" for size in ways[0]["fits"])]]
        for way in ways:
            fits = ["fits" if fit else "no" for fit in way["fits"].values()]
            rows.append([way["training"], spelt(way["gradient_checkpointing"]), f"{way['gb']:.1f} GB", *fits])
        return rows

    def _sample(self) -> list[list[tuple[str, bool]]]:
        def shown(text: str) -> str:
            half, hidden = _MOST_SHOWN // 2, len(text) - _MOST_SHOWN
            return printable(text if hidden <= 0 else f"{text[:half]} … {hidden:,} more characters … {text[-half:]}")

        return [[(shown(text), flag) for text, flag in path] for path in self.sample]


def _cards_of(need: dict[str, Any]) -> str:
    counts = [f"{need['cards']}"] if need["cards"] else []
    if need["sharded"] and need["sharded"] < (need["cards"] or math.inf):
        counts.append(f"{need['sharded']} with training.fsdp=true")
    return f"cards of {need['gb']} GB: {', or '.join(counts) or 'more than 64'}"


def _boxes(passes: Sequence[Batch], columns: int) -> list[Box]:
    """A padded pass has a row for each sample; a forest wraps at ``columns``. An empty row follows each pass."""
    boxes, top = [], 0
    for batch in passes:
        kinds = np.full(batch.tokens.size, "prompt", dtype=object)
        kinds[batch.predictions.at] = "supervised"
        width = columns
        if isinstance(batch, Padded):
            width = batch.tokens.shape[1]
            kinds[(np.arange(width) >= batch.lengths[:, None]).ravel()] = "padding"
        for start in range(0, len(kinds), width):
            place = 0
            for kind, group in groupby(kinds[start : start + width]):
                boxes.append(Box(top, place, size := len(list(group)), kind))
                place += size
            top += 1
            if top >= _MOST_ROWS:
                return boxes
        top += 1
    return boxes

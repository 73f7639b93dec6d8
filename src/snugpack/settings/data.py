"""Where samples come from, and what happens to those that do not fit."""

import io
import re
from dataclasses import dataclass, field, replace
from math import isqrt
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from snugpack.errors import SnugpackError
from snugpack.settings.values import Count, Share

TooLong = Literal["error", "truncate", "drop", "split"]
Paths = str | list[str]

SampleBy = Literal["line", "paragraph", "document"]
EACH_ROW = "row"
"""The value of ``data.split_by`` under which no rows are held out together."""
_MOST_WEIGHT = 1000
_LONGEST_SIDE = 2048  # that anyone would give for max_pixels


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The user's name for each field that we read."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    tools: str | None = None
    input_ids: str | None = None
    labels: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Paths | dict[str, Paths | None] | None = None  # a mapping names sources
    weights: list[float] | dict[str, float] | None = None  # how often a source's samples come in an epoch
    eval: Paths | dict[str, Paths | None] | None = None  # a mapping names sets that are evaluated apart
    eval_share: Share = 0.0
    split_by: str | None = None  # a column: rows with one value in it are held out together. None finds such rows
    streaming: bool = False
    config_name: str | None = None
    encoding: str = "utf-8"
    columns: Columns = field(default_factory=Columns)
    ignore: str | list[str] | None = None  # columns that are passed over, whatever their names say
    at_least: dict[str, float] | None = None  # for a column that grades rows, the lowest grade that is trained
    blank_answers: bool = False  # whether an answer may be blank
    as_stored: bool = False  # whether to train a value that an export may have changed
    every_file: bool = False  # whether to read a folder's or a glob's files, whatever their names say
    sample_by: SampleBy | None = None  # for plain text; None goes by the file
    chat: bool | None = None  # whether a prompt and its answer go through the chat template; None: if there is one
    chat_template: str | None = None  # a file, or the name of a model whose template to use
    template_args: dict[str, Any] = field(default_factory=dict)
    max_length: Annotated[int, Field(ge=2)] | None = None  # the model's limit
    too_long: TooLong = "error"
    bad_rows: Literal["error", "skip"] = "error"
    snap: Count | None = None  # what the model needs
    max_pixels: Count | None = None
    folders: Literal["plain", "kohya"] | None = None  # None goes by their names
    regularisation: str | list[str] | None = None  # folders of images for prior preservation

    def __post_init__(self) -> None:
        for split in "train", "eval":
            given = getattr(self, split)
            if isinstance(given, dict):  # null unsets a name, as it does any key
                object.__setattr__(self, split, {name: own for name, own in given.items() if own} or None)
        if self.split_by and not self.eval_share:
            raise SnugpackError("data.split_by says how rows are held out, so it needs data.eval_share, such as 0.05.")
        self._check_sources()
        if self.eval_share and self.eval:
            raise SnugpackError("data.eval and data.eval_share both choose the evaluation samples. Keep one.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise SnugpackError(f"data.encoding={self.encoding} is no encoding, such as cp1252 or utf-16.") from None

    @property
    def ignored(self) -> list[str]:
        return _listed(self.ignore)

    def check_area(self, usual: int) -> None:
        """Refuse a ``max_pixels`` that is surely a side. ``usual`` is the area of the pictures that the model knows."""
        side = self.max_pixels
        if side and side <= _LONGEST_SIDE and 16 * side <= usual:
            raise SnugpackError(
                f"data.max_pixels={side} is an area, so pictures would shrink to about {isqrt(side)}x{isqrt(side)}. "
                f"Give both sides, as in {side}x{side}."
            )

    def paths(self, split: str = "train") -> list[str]:
        """Return the files, folders, globs or data sets that ``data.train`` or ``data.eval`` names."""
        given = self.train if split == "train" else self.eval
        return [path for own in (given.values() if isinstance(given, dict) else [given]) for path in _listed(own)]

    def sources(self) -> dict[str, list[str]]:
        """Return the paths of each named source, if there are any. A list with weights is named after its files."""
        if isinstance(self.train, dict):
            return {name: _listed(own) for name, own in self.train.items()}
        paths = self.paths() if self.weights else []
        stems = [re.sub(r"[^\w-]+", "_", _stem(path)) or "source" for path in paths]
        names = [stem if stems.count(stem) == 1 else f"{stem}-{number}" for number, stem in enumerate(stems, 1)]
        return {name: [path] for name, path in zip(names, paths, strict=True)}

    def source_weights(self) -> dict[str, float]:
        weights = self.weights or {}
        if isinstance(weights, list):
            return dict(zip(self.sources(), weights, strict=True))
        return dict.fromkeys(self.sources(), 1.0) | weights

    def eval_sets(self) -> dict[str, "Data"]:
        """Return these settings with each set alone as ``eval``. One that has no name has the empty one."""
        if isinstance(self.eval, dict):
            return {name: replace(self, eval=own) for name, own in self.eval.items()}
        return {"": self} if self.eval else {}

    def _check_sources(self) -> None:
        for split, given in ("train", self.train), ("eval", self.eval):
            for name in given if isinstance(given, dict) else ():
                if not re.fullmatch(r"[\w-]+", name):
                    raise SnugpackError(f"data.{split}.{name}: a name is made of letters, digits, _ and -.")
        if not self.weights:
            return
        names = list(self.sources())
        if self.streaming:
            raise SnugpackError("A stream is read in file order, so it takes no data.weights. Remove one of the two.")
        if isinstance(self.weights, list) and len(self.weights) != len(names):
            raise SnugpackError(
                f"data.weights has {len(self.weights)} values, but data.train has {len(names)} sources."
            )
        for name, weight in self.source_weights().items():
            if name not in names:
                known = f"only {', '.join(names)}" if names else f"as in data.train.{name}=rows.jsonl"
                raise SnugpackError(f"data.weights.{name}: data.train has no source of that name, {known}.")
            if not 0 < weight <= _MOST_WEIGHT:
                raise SnugpackError(f"data.weights: {name}'s {weight:g} must be above 0 and at most {_MOST_WEIGHT:,}.")

    def name(self, split: str = "train") -> str:
        return ", ".join(self.paths(split))

    @property
    def stem(self) -> str:
        """A word for the training data that can name a folder: ``chats`` for ``chats.jsonl`` or ``chats/*.csv``."""
        return _stem(next(iter(self.paths()), ""))


def _listed(paths: Paths | None) -> list[str]:
    return [path for path in (paths if isinstance(paths, list) else [paths]) if path]


def _stem(name: str) -> str:
    path = Path(name)
    if not re.search(r"[*?]", str(path)):
        return path.name.partition(".")[0]
    words = (re.split(r"[.*?\[]", part)[0].strip("-_ ~/\\") for part in reversed(path.parts))
    return next(filter(None, words), "")

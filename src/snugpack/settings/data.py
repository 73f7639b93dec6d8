"""Where samples come from, and what happens to those that do not fit."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from snugpack.errors import SnugpackError

TooLong = Literal["error", "truncate", "drop", "split"]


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
    train: str | list[str] | None = None
    eval: str | list[str] | None = None
    eval_share: float = 0.0
    streaming: bool = False
    config_name: str | None = None
    encoding: str = "utf-8"
    columns: Columns = field(default_factory=Columns)
    sample_by: Literal["line", "paragraph", "document"] = "line"  # for plain text
    chat: bool | None = None  # whether a prompt and its completion go through the chat template; None: Alpaca rows do
    chat_template: str | None = None  # a file, or the name of a model whose template to use
    template_args: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None  # the model's limit
    too_long: TooLong = "error"
    bad_rows: Literal["error", "skip"] = "error"
    snap: int | None = None  # what the model needs
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.eval_share < 1:
            raise SnugpackError(f"data.eval_share={self.eval_share} must be at least 0 and below 1.")
        if self.eval_share and self.eval:
            raise SnugpackError("data.eval and data.eval_share both choose the evaluation samples. Keep one.")
        for name, least in ("max_length", 2), ("snap", 1), ("max_pixels", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise SnugpackError(f"data.{name}={value} must be {least} or more.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise SnugpackError(f"data.encoding={self.encoding} is no encoding, such as cp1252 or utf-16.") from None

    def paths(self, split: str = "train") -> list[str]:
        """The files, folders, globs or data sets that ``data.train`` or ``data.eval`` names."""
        given = self.train if split == "train" else self.eval
        return [path for path in (given if isinstance(given, list) else [given]) if path]

    def name(self, split: str = "train") -> str:
        return ", ".join(self.paths(split))

    @property
    def stem(self) -> str:
        """A word for the training data that can name a folder: ``chats`` for ``chats.jsonl`` or ``chats/*.csv``."""
        path = Path(next(iter(self.paths()), ""))
        if not re.search(r"[*?]", str(path)):
            return path.name.partition(".")[0]
        words = (re.split(r"[.*?\[]", part)[0].strip("-_ ~/\\") for part in reversed(path.parts))
        return next(filter(None, words), "")

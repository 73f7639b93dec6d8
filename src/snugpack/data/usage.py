"""What tokenising a file's rows needed and met."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Usage:
    # About the rows so far.
    amendments: set[str] = field(default_factory=set)
    template_args: dict[str, Any] | None = None  # those that every chat has
    end_tokens: set[int] = field(default_factory=set)
    supervised: np.ndarray | None = None  # for each token id
    largest_id: int = 0
    tried: set[tuple[str, str]] = field(default_factory=set)  # fields of which it is known whether they are read
    # About the last row, until the reading takes them.
    remarks: set[str] = field(default_factory=set)
    unused: list[str] = field(default_factory=list)

    def share_args(self, args: dict[str, Any]) -> None:
        known = args if self.template_args is None else self.template_args
        self.template_args = {name: value for name, value in known.items() if name in args and args[name] == value}

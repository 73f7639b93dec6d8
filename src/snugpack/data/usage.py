"""What tokenising a file's rows needed and met."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from snugpack.data.samples import Facts
from snugpack.plan.sample import TokenPath

_AT_ONCE = 256  # paths, since a call to NumPy costs more than a short row


@dataclass
class Usage:
    # About the rows so far.
    amendments: set[str] = field(default_factory=set)
    template_args: dict[str, Any] | None = None  # those that every chat has
    end_tokens: set[int] = field(default_factory=set)
    supervised: set[int] = field(default_factory=set)
    largest_id: int = 0
    tried: set[tuple[str, str]] = field(default_factory=set)  # fields of which it is known whether they are read
    _waiting: list[TokenPath] = field(default_factory=list)
    # About the last row, until the reading takes them.
    remarks: set[str] = field(default_factory=set)
    unused: list[str] = field(default_factory=list)

    def add(self, path: TokenPath) -> None:
        self._waiting.append(path)
        if len(self._waiting) == _AT_ONCE:
            self.count()

    def count(self) -> None:
        """Bring ``supervised`` and ``largest_id`` up to date."""
        if self._waiting:
            labels = np.unique(np.concatenate([path.labels for path in self._waiting]))
            tokens = np.concatenate([labels, *(path.tokens for path in self._waiting)])
            self.supervised.update(labels[labels >= 0].tolist())
            self.largest_id = max(self.largest_id, int(tokens.max(initial=0)))
            self._waiting.clear()

    def added_to(self, facts: Facts, tokenizer: Any) -> Facts:
        """Return the facts with what the model and the saved tokenizer need to know of the rows."""
        self.count()
        return replace(
            facts,
            end_tokens=sorted(self.end_tokens),
            special_tokens=sorted(self.supervised.intersection(getattr(tokenizer, "added_tokens_decoder", ()))),
            largest_id=self.largest_id,
            amendments=sorted(self.amendments),
            template_args=self.template_args or {},
        )

    def share_args(self, args: dict[str, Any]) -> None:
        known = args if self.template_args is None else self.template_args
        self.template_args = {name: value for name, value in known.items() if name in args and args[name] == value}

"""The named values of a row, a message, a part or a call. Whatever is not taken from them is reported."""

import re
from functools import lru_cache
from typing import Any, Self

from snugpack.data.files.row import Row

EMPTY: tuple[Any, ...] = (None, "", [], {})
_NUMBERS = {"true": 1.0, "false": 0.0}


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.strip()).lower()


def as_number(value: Any) -> float | None:
    """A flag or a weight, also as a table's cell spells it."""
    text = str(value).strip().lower()
    try:
        return _NUMBERS[text] if text in _NUMBERS else float(text)
    except ValueError:
        return None


def remark(row: Row, text: str) -> None:
    """Count the row among those of which ``text`` is said at the end of the reading."""
    if row.findings is not None:
        row.findings.remark(text, (row.file, row.number))


class Fields:
    """``left`` holds what nobody has taken yet. A column that is ``needed`` for one purpose serves no other."""

    __slots__ = ("left", "needed", "row", "values")

    def __init__(self, row: Row, values: dict[str, Any] | None = None) -> None:
        self.row, self.values = row, row.fields if values is None else values
        self.left = dict(self.values)
        self.needed: tuple[str, ...] = ()

    @classmethod
    def of(cls, row: Row, given: dict[str, Any]) -> Self:
        """An object inside the row, where ``toolCall`` is the same key as ``tool_call``."""
        return cls(row, {snake_case(key): value for key, value in given.items() if value is not None})

    def peek(self, *names: str) -> Any:
        """The first value under one of the ``names``. An empty one counts only if there is no other."""
        found = [self.values[name] for name in names if self.values.get(name) is not None and name not in self.needed]
        return next((value for value in found if value not in EMPTY), found[0] if found else None)

    def take(self, *names: str) -> Any:
        """As ``peek``. Another of the names is taken too if it repeats the value."""
        value = self.peek(*names)
        for name in names:
            if name in self.left and self.left[name] == value:
                del self.left[name]
        return value

    def need(self, column: str) -> Any:
        self.left.pop(column, None)
        self.needed += (column,)
        value = self.values.get(column)
        return self.row.value(column) if value is None else value

    def rest(self) -> dict[str, Any]:
        return {name: value for name, value in self.left.items() if value not in EMPTY}

    def close(self, owner: str = "") -> None:
        for name in self.rest():
            self.row.leave_unused(f"the key {name} of {owner}" if owner else name)

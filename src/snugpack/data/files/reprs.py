"""Lists and objects as Python and NumPy print them, which is how pandas and ``datasets`` write them into a cell.

NumPy leaves out commas, so ``['a' 'b']`` has two items where Python's own parser would join them. Nothing is evaluated.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any

_TOKEN = re.compile(
    r"""[\s,]*+(?:\w+=(?:\([^()]*\)|'[^']*'|\w+)[\s,]*+)*+"""  # dtype=object and the like say nothing of the value
    r"""(b?'(?:[^'\\\n]|\\.)*+'|b?"(?:[^"\\\n]|\\.)*+"|[\w.+-]++\(?|\S)"""
)
_CONSTANTS = {"None": None, "nan": None, "True": True, "False": False, "np.True_": True, "np.False_": False}
_WRAPPERS = re.compile(r"(array|list|np\.\w+|Decimal)\(")
_CLOSING = {"[": "]", "{": "}"}


class Elided(ValueError):
    """NumPy prints only the ends of a list of over a thousand items."""


def from_repr(text: str) -> Any:
    """Raises ``ValueError`` or ``RecursionError`` if the text is no such thing."""
    tokens = (match[1] for match in _TOKEN.finditer(text.rstrip(", \t\r\n")))
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            value = _value(next(tokens, ""), tokens)
    except (SyntaxError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    if next(tokens, None) is not None:
        raise ValueError("text after the value")
    return value


def time_text(moment: datetime) -> str:
    """The likeliest spelling of the text that a loader took for a time."""
    return moment.date().isoformat() if moment.time() == time() and not moment.tzinfo else moment.isoformat()


def _value(token: str, tokens: Iterator[str]) -> Any:
    if token == "...":
        raise Elided("has lost its middle, which NumPy printed as three dots. Save the data as JSON Lines or Parquet.")
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    if token.endswith(("'", '"')):
        return ast.literal_eval(token)
    if token not in _CLOSING and not token.endswith("("):
        return int(token) if token.lstrip("-").isdecimal() else float(token)
    items: list[Any] = []
    while (inner := next(tokens, "")) != _CLOSING.get(token, ")"):
        if token == "{" and len(items) % 2:
            inner = next(tokens, "") if inner == ":" else ""
        items.append(_value(inner, tokens))
    if token == "{":
        return dict(zip(map(str, items[::2]), items[1::2], strict=True))
    if token in ("[", "("):
        return items
    if token == "datetime.datetime(":
        return time_text(datetime(*items))
    if _WRAPPERS.fullmatch(token) and len(items) == 1:
        return items[0]
    raise ValueError(f"{token}...) is no value")

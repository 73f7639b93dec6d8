"""Text for the terminal, in which a user's own text stays text."""

import re
from typing import Any

from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that would move the cursor, set colours or turn the line round."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def summary_table(summary: dict[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in summary.items():
        if value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            table.add_row(
                Text(name.replace("_", " ")), Group(*(Padding(summary_table(one), (0, 0, 1, 0)) for one in value))
            )
        else:
            table.add_row(Text(name.replace("_", " ")), Text(printable(spelt(value))))
    return table


def spelt(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ", ".join(f"{name.replace('_', ' ')} {spelt(item)}" for name, item in value.items())
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return "; ".join(map(spelt, value))
    if isinstance(value, float):
        return f"{value:.5g}" if abs(value) < 1000 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)

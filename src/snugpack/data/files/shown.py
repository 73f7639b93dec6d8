"""A workbook's cell as its sheet shows it."""

import math
import re
from datetime import date, time, timedelta
from functools import cache
from typing import Any

from openpyxl.styles.numbers import FORMAT_DATE_XLSX14
from openpyxl.utils.escape import unescape
from ssf import SSF

from snugpack.errors import SnugpackError

_AS_TYPED = ("general", "@")
_SHORT_DATE = "m/d/yyyy"  # the built-in short date follows the reader's region, which the file does not hold
_LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]'
_DOT = re.compile(rf"({_LITERAL})|\.(?!0)")
_NAMES = re.compile(r"mmm|ddd", re.IGNORECASE)  # of months and days
_REGION = re.compile(r"\[\$[^\]-]*-([^\]]+)\]")
_ENGLISH = re.compile(r"[0-9a-f]*09|f[48]00|en(-.*)?|x-sys.*", re.IGNORECASE)


def shown_text(cell: Any) -> str:
    """Raise ``SnugpackError`` for a number format that cannot be followed."""
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    code = _SHORT_DATE if cell.number_format == FORMAT_DATE_XLSX14 else cell.number_format
    if isinstance(value, date | time | timedelta):
        return str(value) if code.lower() in _AS_TYPED else _formatted(_for_dates(code), value)
    digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # all that Excel shows: 0.1 + 0.2 is 0.3
    if code.lower() in _AS_TYPED:
        return digits
    if "general" in code.lower():  # with a unit around it
        return _formatted(re.sub("(?i)general", "@", code.partition(";")[0]), digits)
    # Excel rounds the decimal digits, so 0.145 is 15%, although the nearest float lies just below.
    return _formatted(code, value + 4 * math.copysign(math.ulp(value), value) if value % 1 else value)


def _for_dates(code: str) -> str:
    region = _REGION.search(code)
    if region and not _ENGLISH.fullmatch(region[1]) and _NAMES.search(re.sub(_LITERAL, "", code)):
        raise SnugpackError("shows the name of a month or a day in another language. Save the sheet as CSV UTF-8")
    return _DOT.sub(lambda found: found[1] or r"\.", code)  # ssf takes a bare dot for the start of milliseconds


def _formatted(code: str, value: Any) -> str:
    try:
        text = _formatter().format(code, value).strip()
    except (ValueError, TypeError, ArithmeticError, LookupError):
        text = "#"
    if text and not text.strip("#"):
        raise SnugpackError(f"cannot be shown in its number format, {code}. Save the sheet as CSV UTF-8")
    return text


@cache
def _formatter() -> SSF:
    """Its support for regions sets the process's locale, and fails with today's Babel."""
    return SSF(errors="raise", locale_support=False)

"""A classifier's labels: from what people write to the numbers that the loss takes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import groupby

import numpy as np

from snugpack.data.files.row import Row
from snugpack.errors import SnugpackError, nearest

MOST_CLASSES = 50_000
NO_LABEL = "-1"  # how `datasets` marks a row that has none
_LONGEST_LABEL = 1000  # characters

_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")
_PADDED = re.compile(r"[+-]?0[0-9]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+")
_MISSING = re.compile(r"nan|n/?a|null|-?inf(inity)?|#.*", re.IGNORECASE)

Where = Callable[[int], str]
"""Names the row of a label."""


def label_text(row: Row, name: str) -> str:
    """A label is the same whether it was saved as ``1``, ``"1"`` or ``1.0``, and however its accents are composed."""
    value = row.value(name)
    if isinstance(value, list | dict):
        row.fail(f"{name} must be one class or number. For several labels to a sample, use snugpack.Trainer.")
    text = row.as_text(value).strip()
    if not 0 < len(text) <= _LONGEST_LABEL:
        row.fail(f"{name} must have 1 to {_LONGEST_LABEL:,} characters. Mend it, or remove the row.")
    whole = _WHOLE.fullmatch(unicodedata.normalize("NFKC", text))
    return whole[1] if whole else unicodedata.normalize("NFC", text)


def is_scale(labels: Collection[str]) -> bool:
    """Whether -1 is a class, as in -1, 0, 1 or -2 to 2. Beside names, or classes that count upwards, it is none."""
    others = set(labels) - {NO_LABEL}
    return bool(others) and (others <= {"0", "1"} or any(name[0] == "-" and _WHOLE.fullmatch(name) for name in others))


def may_mean_no_label(labels: Sequence[str]) -> bool:
    """Whether -1 stands beside 0 or 1 as rows without a label do: seldom, or all together among mixed rows."""
    counts = Counter(labels)
    if not counts.keys() <= {NO_LABEL, "0", "1"}:
        return False
    if counts[NO_LABEL] < max(2, min(count for name, count in counts.items() if name != NO_LABEL) / 3):
        return len(counts) == 3 or counts[NO_LABEL] < counts.total() / 10
    stretches = Counter(name for name, _ in groupby(labels))
    return stretches[NO_LABEL] == 1 and stretches["0"] > 2 and stretches["1"] > 2


def find_classes(labels: Sequence[str], where: Where) -> list[str]:
    """The distinct labels, sorted; by value if all are whole numbers."""
    spellings: dict[str, str] = {}
    for index, label in enumerate(labels):
        first = spellings.setdefault(label.removeprefix("+") if _WHOLE.fullmatch(label) else label.casefold(), label)
        if first != label:
            raise SnugpackError(
                f"{where(index)}: the label {label} is spelt {first} in {where(labels.index(first))}. Choose one."
            )
    classes = list(spellings.values())
    if len(classes) > MOST_CLASSES:
        raise SnugpackError(f"{len(classes):,} classes are over the limit of {MOST_CLASSES:,}. Is it the right column?")
    if all(_WHOLE.fullmatch(name) for name in classes):
        return sorted(classes, key=lambda name: (int(name), name))
    counts = Counter(labels)
    words = [name for name in classes if not _NUMBER.fullmatch(name.replace(",", "."))]
    if 2 * sum(counts[word] for word in words) < len(labels):
        for word in (word for word in words if counts[word] == 1 or _MISSING.fullmatch(word)):
            raise SnugpackError(
                f"{where(labels.index(word))}: the label {word} stands among numbers. Mend it, or remove the row."
            )
    if not words:
        for name in filter(_FRACTION.fullmatch, classes):
            raise SnugpackError(
                f"{where(labels.index(name))}: the label {name} is a fraction, not a class. "
                "To predict numbers, set model.config.problem_type=regression."
            )
    return sorted(classes, key=str.casefold)


def class_ids(classes: Sequence[str]) -> dict[str, int]:
    """Each class by its name, and by its number too unless some name is a number."""
    named = {name: index for index, name in enumerate(classes)}
    return named if any(map(_WHOLE.fullmatch, classes)) else {str(index): index for index in named.values()} | named


def as_classes(labels: Sequence[str], classes: Sequence[str], where: Where) -> np.ndarray:
    ids = {unicodedata.normalize("NFC", name): number for name, number in class_ids(classes).items()}
    if not any(_PADDED.match(name) for name in ids):  # a model that knows 7 and not 007 was taught them as one
        ids |= {
            label: ids[str(int(label))] for label in set(labels) if _WHOLE.fullmatch(label) and str(int(label)) in ids
        }
    for index, label in enumerate(labels):
        if label not in ids:
            shown = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
            raise SnugpackError(f"{where(index)}: {label} is not one of the classes {shown}.{nearest(label, classes)}")
    return np.array([ids[label] for label in labels], dtype=np.int64)


def as_numbers(labels: Sequence[str], where: Where) -> np.ndarray:
    for index, label in enumerate(labels):
        if not _NUMBER.fullmatch(label) or abs(float(label)) > 1e18:
            raise SnugpackError(f"{where(index)}: regression needs a number such as 2.5 as the label, not {label}.")
    return np.array(labels, dtype=np.float32)

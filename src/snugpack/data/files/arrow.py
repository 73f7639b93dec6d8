"""Rows from Parquet and from tables of ``datasets``, as the JSON that they were made from.

Each column's type gives a function that restores its values, or none where they need nothing.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet, types

from snugpack.data.files.exported import NULLS
from snugpack.data.files.findings import Altered, Findings
from snugpack.data.files.reprs import time_text
from snugpack.data.files.row import DECODER, Entry, Number, column_name
from snugpack.errors import BadFile, SnugpackError

_MOST_NUMBERS = 64
BATCH = 256  # rows converted at once
_WHOLE = "has whole numbers stored as fractions, so 1 and 1.0 are both trained as 1.0"
_TIMES = "has dates stored without their spelling, which are trained as 2024-01-31 or 2024-01-31T09:30:00"

Restore = Callable[[Any], Any]
Note = Callable[[str], None]
"""Told what cannot be known of a value."""


def read_parquet(stream: IO[bytes], name: str, findings: Findings) -> Iterator[Entry]:
    try:
        yield from read_batches(parquet.ParquetFile(stream).iter_batches(BATCH), name, findings)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFile(f"{name} is not a whole Parquet file: {error}") from None


def read_batches(batches: Iterable[pa.RecordBatch | pa.Table], name: str, findings: Findings) -> Iterator[Entry]:
    number = 0
    doubts: set[str] = set()
    for batch in batches:
        if len(set(batch.schema.names)) < len(batch.schema):
            raise BadFile(f"{name}: two columns have the same name. Rename one.")
        restorers = [
            (field.name, restore) for field in batch.schema if (restore := _column_restorer(field.type, doubts))
        ]
        for fields in batch.to_pylist():
            number += 1
            try:
                for column, restore in restorers:
                    if fields[column] is not None:
                        fields[column] = restore(fields[column])
                    while doubts:
                        findings.doubt(column_name(column), doubts.pop(), (name, number))
            except SnugpackError as error:
                fields = error
            yield number, fields


def class_labels(schema: pa.Schema) -> set[str]:
    """The columns that ``datasets`` has marked as a ``ClassLabel``."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column_name(name) for name, kind in features.items() if "_type" in kind and kind["_type"] == "ClassLabel"
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        return set()


def _column_restorer(kind: pa.DataType, doubts: set[str]) -> Restore | None:
    """A column of dates has no other spelling to lose, unlike a date within JSON."""
    return time_text if types.is_timestamp(kind) else _restorer(kind, doubts, lambda loss: doubts.add(Altered(loss)))


def _restorer(kind: pa.DataType, doubts: set[str], note: Note | None) -> Restore | None:
    """``note`` is for values that are trained as JSON text, where each null and digit counts."""
    if isinstance(kind, pa.JsonType):
        return _from_json
    if types.is_struct(kind):
        return _struct(kind, doubts, note)
    if types.is_map(kind):
        item = _restorer(kind.item_type, doubts, note) or (lambda value: value)
        return lambda pairs: {str(key): None if value is None else item(value) for key, value in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        each = _restorer(kind.value_type, doubts, note)
        if types.is_floating(kind.value_type):  # an embedding is long, and seldom trained
            return each and partial(_numbers, each)
        return each and (lambda values: [None if value is None else each(value) for value in values])
    if types.is_decimal(kind):
        return lambda value: Number(str(value))
    if types.is_timestamp(kind):
        return lambda value: (note and note(_TIMES)) or time_text(value)
    if types.is_floating(kind):
        scalar = kind.to_pandas_dtype()

        def number(value: float) -> float | None:
            if note and value.is_integer():
                note(_WHOLE)
            return float(str(scalar(value))) if value == value else None  # a float32's 0.1 is not 0.10000000149

        return number
    return None


def _numbers(each: Restore, values: list[Any]) -> list[Any]:
    return [None if value is None else each(value) for value in values] if len(values) <= _MOST_NUMBERS else values


def _struct(kind: pa.StructType, doubts: set[str], note: Note | None) -> Restore:
    """Arrow gives each object the keys of all the others, as nulls. A key that is always null was written so."""
    if {field.name for field in kind} & {"role", "from", "bytes"}:  # a message's own keys are not trained
        note = None

    def note_within(field: pa.Field) -> Note | None:
        if note is None and field.name in ("arguments", "args", "input"):
            return doubts.add  # a call means the same with 1.0 for 1, and without an argument that is null
        if note is None and field.name in ("content", "value") and types.is_struct(field.type):
            return lambda loss: doubts.add(Altered(loss))
        return note

    restorers = {field.name: _restorer(field.type, doubts, note_within(field)) for field in kind}
    written = {field.name for field in kind if note and types.is_null(field.type)}

    def restore(given: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in given.items():
            inner = restorers[key]
            if value is not None and inner:
                value = inner(value)
            if value is not None or key in written:
                kept[key] = value
        if note and len(kept) < len(given):
            note(NULLS)
        return kept

    return restore


def _from_json(text: str) -> Any:
    """``datasets`` stores a string that happens to be JSON as it is. It never breaks lines in JSON of its own."""
    try:
        return text if "\n" in text or text != text.strip() else DECODER.decode(text)
    except (ValueError, RecursionError):
        return text

"""Rows from Parquet and from tables of ``datasets``, as the JSON that they were made from.

Each column's type gives a function that restores its values, or none where they need nothing.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet, types

from snugpack.data.files.exported import NULLS
from snugpack.data.files.findings import Findings
from snugpack.data.files.reprs import time_text
from snugpack.data.files.row import DECODER, Entry, Number, column_name
from snugpack.errors import BadFile, SnugpackError

BATCH = 256  # rows converted at once
_WHOLE = "has whole numbers stored as fractions, so 1 and 1.0 are both trained as 1.0"
_TIMES = "has dates stored without their spelling, which are trained as 2024-01-31 or 2024-01-31T09:30:00"

Restore = Callable[[Any], Any]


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
        restorers = [(field.name, restore) for field in batch.schema if (restore := _restorer(field.type, doubts))]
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


def _restorer(kind: pa.DataType, doubts: set[str], literal: bool = True) -> Restore | None:
    """``literal`` values are trained as JSON text, where each null and digit counts; a message's keys are not."""
    if isinstance(kind, pa.JsonType):
        return _from_json
    if types.is_struct(kind):
        return _struct(kind, doubts, literal)
    if types.is_map(kind):
        item = _restorer(kind.item_type, doubts, literal) or (lambda value: value)
        return lambda pairs: {str(key): None if value is None else item(value) for key, value in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        each = None if types.is_floating(kind.value_type) else _restorer(kind.value_type, doubts, literal)
        return each and (lambda values: [None if value is None else each(value) for value in values])
    if types.is_decimal(kind):
        return lambda value: Number(str(value))
    if types.is_timestamp(kind):
        return lambda value: doubts.add(_TIMES) or time_text(value)  # type: ignore[func-returns-value]
    if types.is_floating(kind):
        scalar = kind.to_pandas_dtype()

        def number(value: float) -> float | None:
            if literal and value.is_integer():
                doubts.add(_WHOLE)
            return float(str(scalar(value))) if value == value else None  # a float32's 0.1 is not 0.10000000149

        return number
    return None


def _struct(kind: pa.StructType, doubts: set[str], literal: bool) -> Restore:
    """Arrow gives each object the keys of all the others, as nulls. A key that is always null was written so."""
    names = {field.name for field in kind}
    literal &= not names & {"role", "from", "bytes"}
    restorers = {
        field.name: _restorer(
            field.type,
            doubts,
            literal
            or field.name in ("arguments", "args", "input")
            or (field.name == "content" and types.is_struct(field.type)),
        )
        for field in kind
    }
    written = {field.name for field in kind if literal and types.is_null(field.type)}

    def restore(given: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in given.items():
            if value is not None and (inner := restorers[key]):
                value = inner(value)
            if value is not None or key in written:
                kept[key] = value
        if literal and len(kept) < len(given):
            doubts.add(NULLS)
        return kept

    return restore


def _from_json(text: str) -> Any:
    """``datasets`` stores a string that happens to be JSON as it is. It never breaks lines in JSON of its own."""
    try:
        return text if "\n" in text or text != text.strip() else DECODER.decode(text)
    except (ValueError, RecursionError):
        return text

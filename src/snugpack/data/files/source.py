"""The files and tables that a run reads: their rows, and their fingerprint."""

import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from snugpack.data.files.exported import restore
from snugpack.data.files.findings import BadRow, Findings
from snugpack.data.files.parse import File, kind_of, suffixes
from snugpack.data.files.row import Entry, Row, column_name
from snugpack.errors import SnugpackError
from snugpack.private.models import dataset_fingerprint
from snugpack.settings.data import SampleBy

_END = 1 << 20  # bytes at each end of a streamed file that stand for all of it


@dataclass(frozen=True)
class Table:
    """A data set that ``datasets`` has loaded, or streams."""

    name: str
    dataset: Any

    @property
    def label(self) -> str:
        return self.name

    def entries(self, wanted: Collection[str], sample_by: SampleBy | None, findings: Findings) -> Iterator[Entry]:
        from snugpack.data.files.arrow import BATCH, read_batches

        return read_batches(self.dataset.with_format("arrow").iter(BATCH), self.name, findings)


@dataclass(frozen=True)
class Source:
    name: str
    parts: list[File | Table]
    names: list[str] = field(
        default_factory=list
    )  # for each part, the named source that it belongs to, if there are any
    ignored: Collection[str] = ()  # columns that no row shows

    @property
    def files(self) -> list[str]:
        return [part.label for part in self.parts]

    def rows(
        self, wanted: Collection[str] = (), sample_by: SampleBy | None = None, findings: Findings | None = None
    ) -> Iterator[Row]:
        """``wanted`` holds the column names that the caller could use, by which a table's header is found.

        Bad rows are noted in ``findings``. Without it, the first is an error.
        """
        names, noted = {column_name(name) for name in wanted}, findings or Findings(self.name, self.files)
        for part in self.parts:
            for number, fields in part.entries(names, sample_by, noted):
                try:
                    row = Row.of(fields, part.label, number)
                except BadRow as error:
                    if findings is None:
                        raise
                    findings.rows += 1
                    findings.reject(error)
                    continue
                for name in self.ignored:
                    row.fields.pop(name, None)
                values = list(row.fields.values())
                if list in map(type, values):
                    restore(row.fields, partial(noted.doubt, place=(part.label, number)))
                if values.count(None) + values.count("") < len(values):
                    noted.rows += 1
                    row.findings = findings
                    yield row

    def is_class_label(self, column: str) -> bool:
        """Whether ``datasets`` has marked the column as a ``ClassLabel``, in which -1 stands for no label."""
        from pyarrow import parquet

        from snugpack.data.files.arrow import class_labels

        for part in self.parts:
            if isinstance(part, Table):
                if part.dataset.features and column in class_labels(part.dataset.features.arrow_schema):
                    return True
            elif kind_of(part.name) == "parquet":
                with part.open() as binary:
                    if column in class_labels(parquet.read_schema(binary)):
                        return True
        return False

    def kinds(self) -> list[object]:
        """What decides, beside the bytes and the settings, how they are read."""
        return [
            dataset_fingerprint(part.dataset) if isinstance(part, Table) else (suffixes(part.name), part.sheet)
            for part in self.parts
        ]

    def digest(self, *, streaming: bool = False) -> str:
        """Of the bytes in order, without names. Checkpoints store it, so it must not change between releases.

        For a stream, a file's size and its two ends stand for it, and a name for what is not on disk.
        """
        digest = hashlib.sha256()
        for part in self.parts:
            for path in _paths(part):
                digest.update(_file_digest(path, streaming))
            if not _paths(part):
                digest.update(part.name.encode())
        return digest.hexdigest()

    def stamps(self) -> list[tuple[int, int]]:
        """They change when a file is written to, even if it is then put back as it was."""
        try:
            return [(stat.st_size, stat.st_mtime_ns) for part in self.parts for stat in map(os.stat, _paths(part))]
        except OSError as error:
            raise SnugpackError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _paths(part: File | Table) -> list[str]:
    if isinstance(part, Table):
        return [entry["filename"] for entry in getattr(part.dataset, "cache_files", ())]
    return [] if part.remote else [part.location]


def _file_digest(path: str, ends_only: bool) -> bytes:
    try:
        with open(path, "rb") as stream:
            if not ends_only:
                return hashlib.file_digest(stream, "sha256").digest()
            start, size = stream.read(_END), stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - _END))
            return hashlib.sha256(b"%d %b%b" % (size, start, stream.read())).digest()
    except OSError as error:
        raise SnugpackError(f"Cannot read {path}: {error.strerror}.") from None

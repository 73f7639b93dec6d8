"""Open one file, and give it to the reader of its kind."""

import codecs
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from snugpack.data.files.findings import Findings
from snugpack.data.files.json_rows import read_json
from snugpack.data.files.row import MOST_CHARACTERS, Entry
from snugpack.data.files.tables import read_csv
from snugpack.data.files.text import read_text
from snugpack.errors import BadFile, SnugpackError
from snugpack.settings.data import SampleBy

_MARKDOWN = (".md", ".markdown")
_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".xlsx": "workbook"}
_KINDS |= {".txt": "text", ".text": "text", ".parquet": "parquet", **dict.fromkeys(_MARKDOWN, "text")}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError)
ENDINGS = ", ".join(_KINDS)
PICTURE_ENDING = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|heic|ppm)\b", re.IGNORECASE)


def suffixes(name: str) -> tuple[str, str | None]:
    """The ending that tells the kind, and the compression."""
    path = PurePosixPath(name.lower())
    compression = _COMPRESSIONS.get(path.suffix)
    return (path.with_suffix("") if compression else path).suffix, compression


def kind_of(name: str) -> str | None:
    return _KINDS.get(suffixes(name)[0])


@dataclass(frozen=True)
class File:
    """``location`` is a path or a URL. ``sheet`` chooses within a workbook."""

    name: str
    location: str
    encoding: str = "utf-8"
    sheet: str | None = None
    has_other_sheets: bool = False  # that are read too

    @property
    def label(self) -> str:
        """What messages call it."""
        return f"{self.name} (sheet {self.sheet})" if self.has_other_sheets else self.name

    @property
    def remote(self) -> bool:
        return "://" in self.location

    def entries(self, wanted: Collection[str], sample_by: SampleBy | None, findings: Findings) -> Iterator[Entry]:
        """Damage to a compressed file may first show as nonsense, so the first fault has the whole file checked."""
        unchecked = suffixes(self.name)[1] is not None
        try:
            try:
                for entry in self._entries(wanted, sample_by, findings):
                    if unchecked and isinstance(entry[1], SnugpackError):
                        unchecked = False
                        self._unpack()
                    yield entry
            except (UnicodeError, SnugpackError) as error:
                if unchecked:
                    self._unpack()
                raise self._undecodable() if isinstance(error, UnicodeError) else error from None
        except _DAMAGE as error:
            damaged = suffixes(self.name)[1] and not getattr(error, "errno", None)
            reason = f"it is cut short or damaged ({error}). Fetch or compress it again" if damaged else error
            raise BadFile(f"Cannot read {self.name}: {reason}.") from None

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        system, path = fsspec.url_to_fs(self.location) if self.remote else (fsspec.filesystem("file"), self.location)
        return system.open(path, mode, compression=suffixes(self.name)[1], **options)

    def _entries(self, wanted: Collection[str], sample_by: SampleBy | None, findings: Findings) -> Iterator[Entry]:
        kind, name = kind_of(self.name), self.name
        if kind == "parquet":
            from snugpack.data.files.arrow import read_parquet
            from snugpack.data.files.packs import check_packs_version

            if not self.remote:
                check_packs_version(self.location)
            with self.open() as binary:
                yield from read_parquet(binary, name, findings)
        elif kind == "workbook":
            from snugpack.data.files.workbook import read_sheet

            with self.open() as binary:
                yield from read_sheet(binary, self.label, self.sheet, wanted, findings, alone=not self.has_other_sheets)
        else:
            with self._text(newline="" if kind == "csv" else None) as stream:
                if kind == "text":
                    yield from read_text(stream, name, sample_by, markdown=suffixes(name)[0] in _MARKDOWN)
                else:
                    yield from (read_json if kind == "json" else read_csv)(stream, name, wanted, findings)

    def _text(self, **options: Any) -> IO[str]:
        return self.open("rt", encoding=self.encoding, **options)

    def _unpack(self) -> None:
        with self.open() as binary:
            while binary.read(1 << 20):
                pass

    def _undecodable(self) -> BadFile:
        """The row is the first that two ways of passing over a wrong byte read differently."""
        number = 1
        with suppress(UnicodeError), self._text(errors="ignore") as short, self._text(errors="replace") as marked:
            while (line := marked.readline(MOST_CHARACTERS)) and line == short.readline(MOST_CHARACTERS):
                number += line.endswith("\n")
        if codecs.lookup(self.encoding).name == "utf-8":
            with self.open() as binary:
                example = "utf-16" if binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "cp1252"
            return BadFile(
                f"{self.name}, row {number}: not UTF-8 text. Save the file as UTF-8 (in Excel, CSV UTF-8), "
                f"or name its encoding, as in data.encoding={example}."
            )
        return BadFile(f"{self.name}, row {number}: not {self.encoding} text. Correct data.encoding.")

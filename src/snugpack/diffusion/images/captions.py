"""Captions, from ``metadata.jsonl`` or from a text file beside each image."""

import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from snugpack.data.files.find import source_of
from snugpack.data.files.row import column_name
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.settings.data import Data

METADATA = ("metadata.jsonl", "metadata.csv")
SUFFIXES = (".txt", ".caption")

_COLUMNS = ("text", "caption", "prompt")
_MOST_BYTES = 2**20


def read_captions(images: Sequence[Path], others: Sequence[Path], column: str | None, encoding: str) -> dict[Path, str]:
    """Return each image's caption, where it has one: from ``metadata.jsonl``, else ``.txt``, else ``.caption``."""
    beside, listed = _Names(others), _Names(images)
    found: dict[Path, list[str]] = {image: [] for image in images}
    for metadata in (path for path in others if path.name.lower() in METADATA):
        rows: dict[Path, int] = {}
        for number, name, caption in _rows(metadata, column, encoding):
            image = listed.find(metadata.parent / name.strip().replace("\\", "/"))
            if image is None:
                raise SnugpackError(f"{metadata}, row {number}: {name!r} is not an image in that folder.")
            if rows.setdefault(image, number) != number:
                raise SnugpackError(f"{metadata}, rows {rows[image]} and {number} both name {name!r}. Keep one.")
            found[image].append(caption)
    unused = {path for path in others if path.suffix.lower() in SUFFIXES}
    for image in images:
        for name in (stem + suffix for suffix in SUFFIXES for stem in (image.stem, image.name)):
            path = beside.find(image.with_name(name))
            if path:
                found[image].append(_text(path, encoding))
                unused.discard(path)
    if unused:
        say_once(f"{len(unused):,} caption file(s) match no image, such as {min(unused)}.")

    texts = {image: [" ".join(text.split()) for text in each if text.strip()] for image, each in found.items()}
    several = [image for image, each in texts.items() if len(set(each)) > 1]
    if several:
        say_once(
            f"{len(several):,} image(s) have several captions, such as {several[0]}. "
            f"A metadata file comes first, then .txt, then .caption."
        )
    return {image: each[0] for image, each in texts.items() if each}


class _Names:
    """Finds a file as Windows or macOS would: whatever its letter case, and however its accents are composed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._exact = {Path(posixpath.normpath(path)): path for path in paths}
        self._loose = {self._fold(path): path for path in paths}

    def find(self, path: Path) -> Path | None:
        return self._exact.get(Path(posixpath.normpath(path))) or self._loose.get(self._fold(path))

    @staticmethod
    def _fold(path: Path) -> str:
        return unicodedata.normalize("NFC", posixpath.normpath(path)).casefold()


def _text(path: Path, encoding: str) -> str:
    wrong = SnugpackError(f"{path} is not {encoding.upper()} text. Save it as UTF-8, or set data.encoding.")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise SnugpackError(f"{path} is over the limit of {_MOST_BYTES >> 20} MiB for a caption.")
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise wrong from error
    except OSError as error:
        raise SnugpackError(f"{path} cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise wrong
    return text


def _rows(path: Path, column: str | None, encoding: str) -> Iterator[tuple[int, str, str]]:
    """Return the row number, file name and caption of each row."""
    wanted = (column_name(column),) if column else _COLUMNS
    for row in source_of(Data(train=str(path), encoding=encoding)).rows(("file_name", *wanted)):
        key = next((name for name in wanted if name in row.fields), None)
        if key is None:
            row.fail(f"no column {' or '.join(wanted)} among {', '.join(row.fields)}. Name it with data.columns.text.")
        if isinstance(row.fields[key], list | dict):
            row.fail(f"{key} must be one string.")
        yield row.number, row.text("file_name"), "" if row.fields[key] is None else row.text(key)

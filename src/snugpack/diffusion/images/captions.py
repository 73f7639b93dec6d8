"""Captions, from ``metadata.jsonl`` or from a text file beside each image."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from snugpack.data.files.find import source_of
from snugpack.data.files.row import column_name
from snugpack.diffusion.images.strays import find_strays
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.notices import say_once
from snugpack.settings.data import Data

SUFFIXES = (".txt", ".caption", ".captions", ".cap", ".tags")
_METADATA = re.compile(r"(metadata|captions?)\.(jsonl?|[ct]sv|parquet|xlsx)", re.IGNORECASE)
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
_COLUMNS = ("text", "caption", "prompt")
_NOT_A_CAPTION = re.compile(r"read ?me|licen[cs]e|notes?|sources?|credits|(sample_)?prompts?", re.IGNORECASE)
_MOST_BYTES = 2**20


def is_metadata(path: Path) -> bool:
    return bool(_METADATA.fullmatch(path.name))


def read_captions(images: Sequence[Path], others: Sequence[Path], column: str | None, encoding: str) -> dict[Path, str]:
    """Return each image's caption, where it has one: from ``metadata.jsonl``, else ``.txt``, else ``.caption``."""
    beside, listed = _Names(others), _Names(images)
    found: dict[Path, list[str]] = {image: [] for image in images}
    for metadata in (path for path in others if is_metadata(path)):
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
    bare = [image for image in images if not "".join(found[image]).strip()]
    for image, path in _apart(bare, images, unused).items():
        found[image].append(_text(path, encoding))
        unused.discard(path)
    for image in bare:
        path = beside.find(image.with_suffix(".json"))
        if path and not is_metadata(path):
            found[image].append(_in_json(path, column))
    _refuse_lost(images, [image for image in images if not found[image]], unused)

    texts = {image: [" ".join(text.split()) for text in each if text.strip()] for image, each in found.items()}
    several = [image for image, each in texts.items() if len(set(each)) > 1]
    if several:
        say_once(
            f"{len(several):,} image(s) have several captions, such as {several[0]}. "
            f"A metadata file comes first, then .txt, then .caption."
        )
    return {image: each[0] for image, each in texts.items() if each}


def _apart(bare: Sequence[Path], images: Sequence[Path], unused: Collection[Path]) -> dict[Path, Path]:
    """Return the captions that lie in another folder than their images, where a name tells which is whose."""
    image_names, names = (Counter(path.stem for path in paths) for paths in (images, unused))
    files = {path.stem: path for path in unused}
    return {image: files[image.stem] for image in bare if image_names[image.stem] == names[image.stem] == 1}


def _in_json(path: Path, column: str | None) -> str:
    fields = read_json(path)
    values = (fields.get(name) for name in ((column,) if column else _COLUMNS)) if isinstance(fields, dict) else ()
    return next((value for value in values if isinstance(value, str) and value), "")


def _refuse_lost(images: Sequence[Path], bare: Collection[Path], unused: Collection[Path]) -> None:
    """A caption without an image is harmless, unless an image has none."""
    lost = sorted(path for path in unused if not _NOT_A_CAPTION.fullmatch(path.stem))
    bare = sorted(set(bare) - set(find_strays(images, ())))
    if bare and lost:
        raise SnugpackError(
            f"{len(bare):,} image(s) have no caption, such as {bare[0]}, and {len(lost):,} caption file(s) match no "
            f"image, such as {lost[0]}. Name each caption as its image is named, or move it out of the folder."
        )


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
    for row in source_of(Data(train=str(path), encoding=encoding)).rows((*_FILE_COLUMNS, *wanted)):
        present = [name for name in wanted if name in row.fields]
        key = next((name for name in present if row.fields[name] not in (None, "")), present[0] if present else None)
        file = next((name for name in _FILE_COLUMNS if name in row.fields), "file_name")
        if key is None:
            row.fail(f"no column {' or '.join(wanted)} among {', '.join(row.fields)}. Name it with data.columns.text.")
        if isinstance(row.fields[key], list | dict):
            row.fail(f"{key} must be one string.")
        yield row.number, row.text(file), "" if row.fields[key] is None else row.text(key)

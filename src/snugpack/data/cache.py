"""The cache of tokenised data."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import xxhash
from filelock import FileLock

from snugpack.errors import SnugpackError
from snugpack.files import private_cache, replacing
from snugpack.notices import say_once

FORMAT = 7
"""Part of every cache key, so raise it whenever the files or the tokenisation change."""

_SUMS, _REMEDY = "checksums.json", " Set SNUGPACK_CACHE."


def cached(key: object, write: Callable[[Path], None]) -> Path:
    """The folder for ``key``. One process writes it while the others wait, and it appears only when whole.

    Every byte of a hit is checked, and nothing is written for one, so the cache may be read-only.
    """
    name = hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:32]
    folder = private_cache("text") / name
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                if folder.exists():
                    say_once(f"The cached tokens in {folder} are damaged, and are made again.")
                if folder.is_file():
                    folder.unlink()
                with replacing(folder, locked=True, remedy=_REMEDY) as draft:
                    draft.mkdir()
                    write(draft)
                    (draft / _SUMS).write_text(json.dumps(_checksums(draft)))
    except OSError as error:
        raise SnugpackError(f"{folder.parent} cannot be written: {error.strerror or error}.{_REMEDY}") from None
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _SUMS).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, object]:
    sums = {}
    for path in folder.iterdir():
        if path.name != _SUMS and not path.name.startswith("."):  # a file browser leaves hidden files
            with path.open("rb") as stream:
                sums[path.name] = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    return {"key": folder.name, "files": sums}

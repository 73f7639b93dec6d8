"""The cache of tokenised data."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from snugpack.files import cache_folder, replacing

FORMAT = 3
"""Part of every cache key, so raise it whenever the files or the tokenisation change."""


def cached(key: object, write: Callable[[Path], None]) -> Path:
    """The folder for ``key``. One process writes it while the others wait, and it appears only when whole."""
    folder = cache_folder() / "text" / hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with replacing(folder, locked=True, remedy=" Set SNUGPACK_CACHE.") as draft:
                draft.mkdir()
                write(draft)
    return folder

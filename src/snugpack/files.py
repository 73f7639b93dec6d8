"""Files and folders that appear whole or not at all, their versions, and the cache folder."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

from snugpack.errors import SnugpackError

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
# PyTorch gives no cause for a write that came up short.
_SHORT_WRITE = re.compile(r"PytorchStreamWriter failed writing|unexpected pos \d+ vs|iostream error")


def cache_folder() -> Path:
    return Path(os.environ.get("SNUGPACK_CACHE") or user_cache_path("snugpack")).expanduser()


def private_cache(name: str) -> Path:
    """Return a folder of the cache that its owner alone can open. Whoever writes there reports a failure to make it."""
    folder = cache_folder() / name
    with suppress(OSError):  # a cache may be read-only
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        mode = folder.stat().st_mode
        if mode & 0o077:
            folder.chmod(mode & 0o700)
    return folder


def check_version(found: int | str, supported: int, what: object) -> None:
    """A release reads every earlier version of a format, and refuses a later one."""
    if not str(found).isdecimal() or int(found) > supported:
        raise SnugpackError(
            f"{what} is of version {found}, from a newer snugpack. This one reads up to {supported}. Upgrade it."
        )


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """``json`` would keep the last of two values for a key, and say nothing."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise SnugpackError(f"the key {key!r} appears twice in one object. Keep one.")
    return fields


def read_json(path: Path, *, unique_keys: bool = False) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeated_keys if unique_keys else None)
    except SnugpackError as error:
        raise SnugpackError(f"{path}: {error}") from None
    except OSError as error:
        raise SnugpackError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise SnugpackError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise SnugpackError(f"{path} is not valid JSON: {error}.") from None


@contextmanager
def needing_room(path: Path, remedy: str = "") -> Iterator[None]:
    """One message for a full disk, which torch, safetensors and tokenizers each report in a type of their own."""
    try:
        yield
    except SnugpackError:
        raise
    except Exception as error:
        codes = (
            code for code in _NO_ROOM if getattr(error, "errno", None) == code or f"os error {code})" in str(error)
        )
        code = next(codes, errno.ENOSPC if _SHORT_WRITE.search(str(error)) else 0)
        if not code:
            raise
        raise SnugpackError(f"{path} cannot be written: {os.strerror(code)}.{remedy}") from None


def flush_to_disk(path: Path) -> None:
    """A file, or all below a folder. Without this, a power cut can leave a renamed file empty."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file() and file.stat().st_nlink == 1:  # a link's content is not ours, and may be read-only
            with open(file, "r+b") as stream:
                os.fsync(stream.fileno())


@contextmanager
def replacing(path: Path, *, locked: bool = False, remedy: str = "") -> Iterator[Path]:
    """Where to write a file or make a folder, which takes the place of ``path`` when the block ends well.

    A caller that is the only writer says ``locked``, and so also clears what a killed one left behind.
    """
    staging = path.parent / f".{path.name}.{'partial' if locked else uuid4().hex}"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        with needing_room(path, remedy):
            yield (draft := staging / path.name)
        if draft.is_file():
            flush_to_disk(draft)
        move_entries(staging, path.parent)
    except OSError as error:
        raise SnugpackError(f"{path} cannot be written: {error.strerror or error}.{remedy}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def move_entries(staging: Path, folder: Path) -> None:
    """Rename all that ``staging`` holds into ``folder``, over what has the same name, and remove ``staging``."""
    for entry in list(staging.iterdir()):
        target = folder / entry.name
        if entry.is_dir() and target.is_dir():
            target.rename(staging / uuid4().hex)  # a rename cannot replace a folder
        entry.replace(target)
    shutil.rmtree(staging)

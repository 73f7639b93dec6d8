"""Reading a JSON document, and writing a file so that a failure leaves the old one whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugpack.errors import SnugpackError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SnugpackError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise SnugpackError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise SnugpackError(f"{path} is not valid JSON: {error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of ``path`` when the block ends well."""
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch()
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SnugpackError(f"{path} cannot be written: {error.strerror}.") from None

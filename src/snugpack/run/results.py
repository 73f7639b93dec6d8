"""A finished run's summary. Its sample answers are rows of the data, so they stay out of the folder that is shared."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.files import private_cache, read_json, replacing
from snugpack.run.checkpoint import GO_ON
from snugpack.run.folder import RESULTS

_PRIVATE = ("answers_to", "answers")


def write_results(folder: Path, summary: dict[str, Any]) -> None:
    shared = json.dumps({key: value for key, value in summary.items() if key not in _PRIVATE}, indent=2, default=str)
    if "answers" in summary:
        with suppress(SnugpackError), replacing(_answers_of(shared)) as draft:  # no run is lost over what it only shows
            draft.write_text(json.dumps({key: summary[key] for key in _PRIVATE}))
    with replacing(folder / RESULTS, remedy=GO_ON) as draft:
        draft.write_text(shared)


def read_results(folder: Path) -> dict[str, Any]:
    """The answers are there as long as the cache has them."""
    summary = read_json(folder / RESULTS)
    with suppress(SnugpackError):
        summary |= read_json(_answers_of((folder / RESULTS).read_text()))
    return summary


def _answers_of(results: str) -> Path:
    return private_cache("answers") / f"{hashlib.sha256(results.encode()).hexdigest()[:32]}.json"

"""``snugpack.json``: what a checkpoint or a finished folder holds beyond the stock trainer's files."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from snugpack.files import check_version, read_json

NOTE = "snugpack.json"
_FORMAT = 1


@dataclass(frozen=True)
class Source:
    """The model or the data of a run."""

    name: str | None
    content: str | None = None  # a hash, by which it is known again under another name


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What ``snugpack train`` knows a run by."""

    settings: dict[str, Any]  # the keys that a resumed run must keep
    step_size: int
    model: Source
    data: Source
    tokens: str | None  # a hash of the tokenised data
    template: str | None
    kept: dict[str, Any]  # the ``training.*`` defaults that the run began with
    base: str | None = None  # a hash of an adapter's base, if that is a folder


@dataclass(frozen=True)
class Unlogged:
    """The steps since the last log entry."""

    loss: float = 0.0  # their sum
    steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Note:
    budget: int | None = None
    checkpointing: bool | None = None  # chosen with the budget; None keeps the user's setting
    sequence_parallel: int = 1  # under another, those two are chosen anew
    onednn: dict[str, list[str]] = field(default_factory=dict)  # see attach.cpu.products.CHOICES
    sizes: dict[str, int] = field(default_factory=dict)  # of the files of tensors
    unlogged: Unlogged = Unlogged()
    run: Identity | None = None


def write_note(folder: Path, note: Note) -> None:
    (folder / NOTE).write_text(json.dumps({"format": _FORMAT, **asdict(note)}))


def read_note(folder: Path) -> Note:
    """A checkpoint of the stock trainer has none, and any entry may be absent from an older one's."""
    if not (folder / NOTE).exists():
        return Note()
    stored = read_json(folder / NOTE)
    check_version(stored["format"], _FORMAT, folder)
    entries: dict[str, Any] = _known(stored, Note) | {"unlogged": Unlogged(**stored.get("unlogged", {}))}
    run = stored.get("run")
    if run:
        sources: dict[str, Any] = {name: Source(**run[name]) for name in ("model", "data")}
        entries["run"] = Identity(**_known(run, Identity) | sources)
    return Note(**entries)


def _known(stored: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {one.name: stored[one.name] for one in fields(kind) if one.name in stored}

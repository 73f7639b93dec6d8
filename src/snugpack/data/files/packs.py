"""Packs as Parquet: one row for each pack.

The samples ``a b c`` (source row 7, the prompt is ``a b``) and ``x y`` (row 2), padded to six, are::

    input_ids     a    b    c    x    y    pad
    labels        -100 -100 c    -100 y    -100
    position_ids  0    1    2    0    1    0
    seq_lengths   3 2 1
    rows          7 2

A sample's first label is always -100, or a trainer that shifts labels would predict it from its neighbour.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from snugpack.files import check_version, replacing
from snugpack.plan.sample import IGNORE, TokenPath

VERSION = 1
_VERSION_KEY, _FACTS_KEY = b"snugpack.packs.version", b"snugpack.packs"
_GROUP = 1 << 21  # tokens held in memory, and written as one row group


class Member(NamedTuple):
    """A sample of a pack, and where it came from."""

    path: TokenPath
    file: int
    row: int


@dataclass(frozen=True)
class Wording:
    """How chats were turned into these tokens. A model that is trained on them has to be asked in the same way."""

    chat_template: Any
    end_tokens: list[int]


def wording_of(path: str | Path) -> Wording | None:
    """Return ``None`` unless these are packs of chats that say so."""
    if not is_packs(path):
        return None
    stated = json.loads(pq.read_schema(path).metadata.get(_FACTS_KEY, "{}")).get("chat")
    return Wording(**stated) if stated else None


def is_packs(path: str | Path) -> bool:
    return _stated_version(path) is not None


def check_packs_version(path: str | Path) -> None:
    """Refuse packs in a later format. Any other file passes, and is the reader's to judge."""
    stated = _stated_version(path)
    if stated is not None:
        check_version(stated.decode(errors="replace"), VERSION, path)


def _stated_version(path: str | Path) -> bytes | None:
    try:
        return (pq.read_schema(path).metadata or {}).get(_VERSION_KEY)
    except (pa.ArrowException, OSError, UnicodeError):
        return None


def write_packs(
    path: Path,
    packs: Iterable[Sequence[Member]],
    *,
    capacity: int,
    pad_id: int | None,
    files: Sequence[str],
    chat: Wording | None = None,
) -> None:
    """Write the file whole or not at all. With a ``pad_id``, every row has exactly ``capacity`` tokens."""
    types = dict.fromkeys(("input_ids", "labels", "position_ids", "seq_lengths"), pa.int32()) | {"rows": pa.int64()}
    if len(files) > 1:
        types["files"] = pa.int32()
    facts = json.dumps({"capacity": capacity, "files": list(files), "chat": chat and asdict(chat)})
    schema = pa.schema(
        {name: pa.list_(kind) for name, kind in types.items()}, {_VERSION_KEY: str(VERSION), _FACTS_KEY: facts}
    )
    with replacing(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        for group in _groups(packs, max(1, _GROUP // capacity)):
            writer.write_table(pa.Table.from_pylist([_row(pack, capacity, pad_id) for pack in group], schema))


def _row(members: Sequence[Member], capacity: int, pad_id: int | None) -> dict[str, Any]:
    tokens, labels = [member.path.tokens for member in members], [member.path.labels for member in members]
    if pad_id is not None and (room := capacity - sum(map(len, tokens))):
        tokens.append(np.full(room, pad_id))
        labels.append(np.full(room, IGNORE))
    positions = np.concatenate([np.arange(len(part), dtype=np.int32) for part in tokens])
    return {
        "input_ids": np.concatenate(tokens, dtype=np.int32),
        "labels": np.where(positions == 0, np.int32(IGNORE), np.concatenate(labels, dtype=np.int32)),
        "position_ids": positions,
        "seq_lengths": [len(part) for part in tokens],
        "rows": [member.row for member in members],
        "files": [member.file for member in members],
    }


def _groups(packs: Iterable[Sequence[Member]], size: int) -> Iterator[Iterable[Sequence[Member]]]:
    remaining = iter(packs)
    for first in remaining:
        yield chain([first], islice(remaining, size - 1))

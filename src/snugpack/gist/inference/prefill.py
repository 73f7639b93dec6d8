"""How a batch's dialogues are read. Turns of one dialogue begin alike, so what they share is read once.

The dialogues ``a b`` and ``a b c`` after the gists ``S V``, and ``x`` after another ``S``, are one row::

    columns   0 1 2 | 3 4 5 6
    tokens    S V S | a b c x
    rows      [0 1 3 4]  [0 1 3 4 5]  [2 6]
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugpack.gist.inference.cache import Compressed
from snugpack.plan.prefixes import common_length
from snugpack.plan.sample import Ints


@dataclass(frozen=True, eq=False)
class Request:
    compressed: Compressed
    dialogue: Ints
    target: Ints | None = None  # the right answer, if its loss is wanted


@dataclass(frozen=True, eq=False)
class Prefill:
    """One call of the model. Its columns are the gists of ``documents``, then ``tokens``."""

    documents: list[Compressed]
    tokens: Ints
    positions: Ints
    sees: NDArray[np.bool_]  # [tokens, columns]
    columns: dict[int, Ints]  # of each request, by its place in the batch


def prefills(requests: Sequence[Request], size: int) -> Iterator[Prefill]:
    """Calls of about ``size`` tokens. The mask is dense, so larger ones would spend their time in attention."""
    ranks = {compressed: n for n, compressed in enumerate(dict.fromkeys(r.compressed for r in requests))}
    order = sorted(range(len(requests)), key=lambda r: (ranks[requests[r].compressed], requests[r].dialogue.tolist()))
    members: dict[int, int] = {}  # a request, and how many tokens it shares with the one before
    held = 0
    for before, row in zip([None, *order], order, strict=False):
        shared = 0 if before is None else _shared(requests[before], requests[row])
        length = len(requests[row].dialogue)
        if members and held + length - shared > (3 * size if 2 * shared > length else size):
            yield _prefill(requests, members)
            members, held, shared = {}, 0, 0
        members[row] = shared
        held += length - shared
    yield _prefill(requests, members)


def _shared(a: Request, b: Request) -> int:
    return common_length(a.dialogue, b.dialogue) if a.compressed is b.compressed else 0


def _prefill(requests: Sequence[Request], members: dict[int, int]) -> Prefill:
    documents = list(dict.fromkeys(requests[row].compressed for row in members))
    edges = np.cumsum([0, *(len(document.owners) for document in documents)])
    gists = {document: np.arange(edges[n], edges[n + 1]) for n, document in enumerate(documents)}
    first = end = int(edges[-1])
    count = sum(len(requests[row].dialogue) - shared for row, shared in members.items())
    tokens, positions = np.empty((2, count), dtype=np.int64)
    sees = np.zeros((count, first + count), dtype=bool)
    columns = {}
    own = np.arange(0)
    for row, shared in members.items():
        compressed, dialogue = requests[row].compressed, requests[row].dialogue
        start, end = end, end + len(dialogue) - shared
        own = np.concatenate([own[:shared], np.arange(start, end)])
        new = slice(start - first, end - first)
        tokens[new] = dialogue[shared:]
        positions[new] = compressed.position + np.arange(shared, len(dialogue))
        sees[new, gists[compressed]] = compressed.visible(None)
        sees[new, own] = np.tri(end - start, len(own), shared, dtype=bool)
        columns[row] = np.concatenate([gists[compressed], own])
    return Prefill(documents, tokens, positions, sees, columns)

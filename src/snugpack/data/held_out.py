"""Rows for evaluation: which are held out, and whether training would see them all the same."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from snugpack.data.groups import GOES_ON, SHORTEST, common_end, prompt_of
from snugpack.data.samples import Samples
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.settings.data import EACH_ROW, Data

S = TypeVar("S", bound=Samples)
_CHECKED, _LEAST_CHECKED = 256, 32  # held-out rows that are looked for among the training rows
_LOOKUPS = 20_000_000  # those rows times the training paths
_WORRYING = 0.2  # the share of rows from which a held-out loss misleads


def hold_out(rows: S, data: Data, seed: int) -> tuple[S, dict[str, S]]:
    """Return the training rows, and ``data.eval_share`` of each source. A group stays on one side."""
    groups, places = rows.groups(data.split_by), rows.source_places()
    held = np.zeros(groups.max() + 1, dtype=bool)
    for place, name in enumerate(rows.source_names or [""]):
        own = np.flatnonzero(places == place)
        if len(own):
            held[_drawn(rows, own, groups, data, seed, name)] = True
    chosen = held[groups]
    if chosen.all():
        raise SnugpackError(f"data.eval_share={data.eval_share} leaves no samples to train on.")
    return rows.select(np.flatnonzero(~chosen)), rows.select(np.flatnonzero(chosen)).by_source()


def _drawn(rows: Samples, own: np.ndarray, groups: np.ndarray, data: Data, seed: int, source: str) -> np.ndarray:
    """Return as many groups, in random order, as come nearest to the share of the ``own`` rows."""
    firsts = own[np.unique(rows.origins()[own], return_index=True)[1]]  # a row that was split counts once
    sizes = np.bincount(groups[firsts])
    order = rows.shuffled(np.flatnonzero(sizes), seed)
    count = 1 + int(np.abs(np.cumsum(sizes[order]) - round(data.eval_share * len(firsts))).argmin())
    if count == len(order):
        what = f"values of data.split_by={data.split_by}" if data.split_by else rows.counted_as
        where, remedy = f" in {source}" if source else "", ""
        if count < len(firsts) and not data.split_by:
            what, remedy = "groups of related rows", f" To hold rows out one by one, set data.split_by={EACH_ROW}."
        raise SnugpackError(
            f"data.eval_share={data.eval_share} of {count:,} {what}{where} leaves none to train on.{remedy}"
        )
    return order[:count]


def trained_too(train: Store, held: Mapping[str, Store]) -> dict[str, list[int]]:
    """Return the rows of each evaluation set that training sees too: as rows, in packs, or as a chat's first turns."""
    own = {
        name: [{_known_by(path, _answer_ends(path)[-1]) for path in rows.paths(index)} for index in range(len(rows))]
        for name, rows in held.items()
    }
    unseen = {key for rows in own.values() for keys in rows for key in keys}
    lengths = {length for length, _ in unseen}
    for index in np.flatnonzero(train.lengths >= min(lengths, default=np.inf)).tolist():
        for path in train.paths(index):
            unseen.difference_update(_known_by(path, end) for end in _answer_ends(path) if end in lengths)
    found = {name: [index for index, keys in enumerate(rows) if keys.isdisjoint(unseen)] for name, rows in own.items()}
    return {name: rows for name, rows in found.items() if rows}


def _answer_ends(path: TokenPath) -> list[int]:
    """Return where each stretch of supervised tokens ends, or else where the path does."""
    supervised = path.labels != IGNORE
    ends = (np.flatnonzero(supervised[:-1] > supervised[1:]) + 1).tolist()
    return ends if ends and not supervised[-1] else [*ends, len(path)]


def _known_by(path: TokenPath, length: int) -> tuple[int, int]:
    pictures = (picture.digest for picture in path.pictures if picture.start < length)
    return length, hash((path.tokens[:length].tobytes(), *pictures))


def note_overlap(train: Store, held: Mapping[str, Store], data: Data) -> None:
    """Say so if many of the prompts that the user has held out open a training row."""
    if data.eval_share and data.split_by in (None, EACH_ROW):
        return
    tokens, starts, ends = train.flat()
    most = int(np.clip(_LOOKUPS // len(starts), _LEAST_CHECKED, _CHECKED))
    for name, rows in held.items():
        picked = np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int).tolist()
        paths = {index: max(rows.paths(index), key=len) for index in picked}
        prompts = {index: prompt_of(path) for index, path in paths.items() if not path.pictures}
        cue = common_end(list(prompts.values()))
        inside = [index for index, prompt in prompts.items() if _is_inside(prompt, cue, tokens, starts, ends)]
        if len(inside) >= max(2, _WORRYING * len(picked)):
            remedy = "remove data.split_by" if data.split_by else "use data.eval_share"
            checked = " checked" if len(picked) < len(rows) else ""
            named = f" of {name}" if name else ""
            say_once(
                f"{len(inside):,} of {len(picked):,} held-out rows{checked}{named} "
                f"lie inside training rows, such as {rows.where(inside[0])}, so the "
                f"evaluation will look better than it is. To keep related rows on one side, {remedy}."
            )


def _is_inside(prompt: np.ndarray, cue: int, tokens: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> bool:
    size = len(prompt) - cue
    if size < SHORTEST:
        return False
    found = np.flatnonzero(ends - starts >= len(prompt))
    for place in (*range(size - 1, size - 5, -1), *np.linspace(size - 5, 0, 32).astype(int).tolist()):
        found = found[tokens[starts[found] + place] == prompt[place]]
        if not len(found):
            return False
    for start, end in zip(starts[found[:64]].tolist(), ends[found[:64]].tolist(), strict=True):
        if np.array_equal(tokens[start : start + size], prompt[:size]):
            rest = tokens[start + size : end]
            closes = (np.array_equal(rest[n : n + cue], prompt[size:]) for n in range(1, GOES_ON) if cue)
            if np.array_equal(rest[:cue], prompt[size:]) or not any(closes):
                return True
    return False

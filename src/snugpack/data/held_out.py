"""Rows for evaluation: which are held out, and whether training would see them all the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.sample import TokenPath
from snugpack.settings.data import Data

_CHECKED, _LEAST_CHECKED = 256, 32  # held-out rows that are looked for among the training rows
_LOOKUPS = 20_000_000  # those rows times the training paths
_SHORTEST = 16  # tokens; shorter prompts meet by chance
_GOES_ON = 4  # tokens by which a prompt has to be longer, so that "question 12" does not hold "question 1"
_WORRYING = 0.2  # the share of rows from which a held-out loss misleads


def named_sets(held: Any) -> dict[str, Any]:
    """Evaluation data is nothing, one data set, or several by name. The one has the empty name."""
    return {} if held is None else dict(held) if isinstance(held, dict) else {"": held}


def hold_out(rows: Store, data: Data, seed: int) -> tuple[Store, dict[str, Store]]:
    """The training rows, and ``data.eval_share`` of each source. A group stays on one side, whatever its sources."""
    groups, places = rows.groups(), rows.source_places()
    held = np.zeros(groups.max() + 1, dtype=bool)
    names = rows.source_names or [""]
    for place, name in enumerate(names):
        own = np.flatnonzero(places == place)
        if len(own):
            held[_drawn(rows, own, groups, data, seed, f" in {name}" * bool(name))] = True
    chosen = held[groups]
    if chosen.all():
        raise SnugpackError(f"data.eval_share={data.eval_share} leaves no samples to train on.")
    train, rest = rows.select(np.flatnonzero(~chosen)), rows.select(np.flatnonzero(chosen))
    return train, rest.by_source() or {"": rest}


def _drawn(rows: Store, own: np.ndarray, groups: np.ndarray, data: Data, seed: int, where: str) -> np.ndarray:
    """Groups in random order, as many as come nearest to the share of these rows."""
    firsts = own[np.unique(rows.origins()[own], return_index=True)[1]]  # a row that was split counts once
    found, sizes = np.unique(groups[firsts], return_counts=True)
    order = np.argsort(np.random.default_rng(seed).permutation(len(found)))
    count = 1 + int(np.abs(np.cumsum(sizes[order]) - round(data.eval_share * len(firsts))).argmin())
    if count == len(found):
        what = f"values of data.split_by={data.split_by}" if data.split_by else "samples"
        raise SnugpackError(f"data.eval_share={data.eval_share} of {count:,} {what}{where} leaves none to train on.")
    return found[order[:count]]


def note_overlap(train: Store, held: Mapping[str, Store], data: Data) -> None:
    """Say so if many held-out prompts open a training row, as a dialogue's earlier turns open its later ones."""
    tokens, starts, ends = train.flat()
    most = int(np.clip(_LOOKUPS // len(starts), _LEAST_CHECKED, _CHECKED))
    for name, rows in held.items():
        picked = np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int).tolist()
        paths = {index: max(rows.paths(index), key=len) for index in picked}
        prompts = {index: _prompt(path) for index, path in paths.items() if not path.pictures}
        cue = _common_end(list(prompts.values()))
        inside = [index for index, prompt in prompts.items() if _is_inside(prompt, cue, tokens, starts, ends)]
        if len(inside) >= max(2, _WORRYING * len(picked)):
            remedy = "another column in data.split_by" if data.split_by else "data.split_by=COLUMN"
            say_once(
                f"{len(inside):,} of {len(picked):,} held-out rows{' checked' * (len(picked) < len(rows))}"
                f"{f' of {name}' * bool(name)} lie inside training rows, such as {rows.where(inside[0])}, so the "
                "evaluation will look better than it is. To keep the rows of a dialogue or a document on one side, "
                f"{'set' if data.eval_share else 'use data.eval_share with'} {remedy}."
            )


def _prompt(path: TokenPath) -> np.ndarray:
    """The tokens before the last answer, or all of a text."""
    breaks = path.at[np.diff(path.at, prepend=-1) > 1]
    return path.tokens[: breaks[-1] + 1] if len(breaks) else path.tokens


def _common_end(prompts: list[np.ndarray]) -> int:
    """The length of what closes every prompt, such as "Answer:". A longer row does not repeat it."""
    size = min(map(len, prompts), default=0)
    last = np.array([prompt[len(prompt) - size :][::-1] for prompt in prompts]).reshape(len(prompts), size)
    return int(np.logical_and.accumulate((last == last[:1]).all(0)).sum())


def _is_inside(prompt: np.ndarray, cue: int, tokens: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> bool:
    if (size := len(prompt) - cue) < _SHORTEST:
        return False
    found = np.flatnonzero(ends - starts >= len(prompt))
    for place in (*range(size - 1, size - 5, -1), *np.linspace(size - 5, 0, 32).astype(int).tolist()):
        if not len(found := found[tokens[starts[found] + place] == prompt[place]]):
            return False
    for start, end in zip(starts[found[:64]].tolist(), ends[found[:64]].tolist(), strict=True):
        if np.array_equal(tokens[start : start + size], prompt[:size]):
            rest = tokens[start + size : end]
            closes = (np.array_equal(rest[n : n + cue], prompt[size:]) for n in range(1, _GOES_ON) if cue)
            if np.array_equal(rest[:cue], prompt[size:]) or not any(closes):
                return True
    return False

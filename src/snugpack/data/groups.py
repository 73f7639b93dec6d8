"""Rows that have to be held out together, as a dialogue's turns do: by a column, or else by their tokens."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from snugpack.data.fields import EMPTY
from snugpack.data.files.row import Row, column_name
from snugpack.plan.order import sort_rows
from snugpack.plan.sample import Ints, TokenPath
from snugpack.settings.data import EACH_ROW

NO_GROUP = -1
SHORTEST = 16  # tokens; shorter prompts meet by chance
GOES_ON = 4  # tokens by which a prompt has to be longer, so that "question 12" does not hold "question 1"
_NEIGHBOURS = 8  # in sorted order, among which a row's later turn is looked for
_CUE_ROWS = 256  # that show how prompts end
_WHOLES = (
    *("dialogue", "dialog", "conversation", "conv", "chat", "session", "thread", "episode", "trajectory", "ticket"),
    *("document", "doc", "article", "group"),
)
_TEXTS = ("context", "passage", "premise")  # that several rows ask about
_QUESTIONS = ("problem", "question", "prompt")
_ID = r"[_ ]?(?:id|idx|index|no|number)"
_COLUMN = re.compile(rf"({'|'.join((*_WHOLES, *_QUESTIONS))}){_ID}|(dialogue|dialog|session|thread|episode)")
_TURN = re.compile(rf"turn(?:{_ID})?")
_PASSAGE = 100  # characters, from which an ``input`` is taken for one


def group_column(row: Row, split_by: str | None) -> str | None:
    """Return the column whose value the row shares with those that belong with it."""
    if split_by:
        return None if split_by == EACH_ROW and EACH_ROW not in row.fields else column_name(split_by)
    name = _usual_column(tuple(row.fields))
    if name is None and "instruction" in row.fields and len(str(row.fields.get("input"))) >= _PASSAGE:
        return "input"
    return name if name and row.fields[name] not in EMPTY and str(row.fields[name]).strip() else None


def is_group_name(column: str) -> bool:
    return bool(_COLUMN.fullmatch(column))


@lru_cache(256)
def _usual_column(columns: tuple[str, ...]) -> str | None:
    """Return the column that names the largest whole. Beside a column of turns, any other id names their dialogue."""
    found = {match[1] or match[2]: name for name in columns if (match := _COLUMN.fullmatch(name))}
    has_turns = any(map(_TURN.fullmatch, columns))
    ids = [name for name in columns if has_turns and re.fullmatch(rf"\w+{_ID}", name) and not _TURN.fullmatch(name)]
    wholes, questions = ([found[word] for word in words if word in found] for words in (_WHOLES, _QUESTIONS))
    return next(iter([*wholes, *ids, *(name for name in _TEXTS if name in columns), *questions]), None)


def found_groups(paths: Sequence[TokenPath], values: Ints, origins: Ints) -> Ints:
    """Number the groups of rows, each of which has one of the ``paths``, a value in its column, and its origin.

    Rows belong together by that value or, if it tells nothing, by their first picture, by an equal prompt, or because
    one's prompt goes on from the other's. What most rows have in common, such as a fixed prompt, groups nothing.
    """
    keys = _telling(values)
    pictures = [int(path.pictures[0].digest[:15], 16) if path.pictures else NO_GROUP for path in paths]
    keys = np.where(keys == NO_GROUP, _telling(np.array(pictures)), keys)
    pairs = [_equal(origins), _equal(keys)]
    loose = np.flatnonzero((keys == NO_GROUP) & (np.array(pictures) == NO_GROUP))
    if len(loose) > 1:
        same, continued = (loose[own] for own in _related(paths, loose))
        pairs += [continued, _equal(_telling(_components(same, len(paths))))]
    return _components(np.concatenate(pairs, axis=1), len(paths))


def prompt_of(path: TokenPath) -> np.ndarray:
    """Return the tokens before the last answer, or all of a text."""
    breaks = path.at[np.diff(path.at, prepend=-1) > 1]
    return path.tokens[: breaks[-1] + 1] if len(breaks) else path.tokens


def common_end(prompts: list[np.ndarray]) -> int:
    """Return the length of what closes every prompt, such as "Answer:". A longer row does not repeat it."""
    size = min(map(len, prompts), default=0)
    last = np.array([prompt[len(prompt) - size :][::-1] for prompt in prompts]).reshape(len(prompts), size)
    return int(np.logical_and.accumulate((last == last[:1]).all(0)).sum())


def _related(paths: Sequence[TokenPath], rows: Ints) -> tuple[Ints, Ints]:
    """Return the pairs of places in ``rows`` that have one prompt, and those of which one goes on from the other."""

    def prompts(places: Sequence[int]) -> Iterator[np.ndarray]:
        return (prompt_of(paths[rows[place]]).astype(np.int32) for place in places)

    cue = common_end(list(prompts(np.linspace(0, len(rows) - 1, min(_CUE_ROWS, len(rows))).astype(int).tolist())))
    tree = sort_rows(len(rows), prompts)
    lengths, shared = tree.lengths, tree.shared
    copies = np.flatnonzero((shared[1:] == lengths[1:]) & (shared[1:] == lengths[:-1]))
    distinct = tree.take(np.setdiff1d(np.arange(len(rows)), copies + 1))
    lengths, shared = distinct.lengths, distinct.shared
    continued, common = [np.zeros((2, 0), dtype=np.int64)], shared[1:]
    waiting = lengths - cue >= SHORTEST  # each is joined to its nearest later turn, and not to all that open alike
    for distance in range(1, min(_NEIGHBOURS + 1, len(lengths))):
        left = np.arange(len(lengths) - distance)
        common = np.minimum(common[: len(left)], shared[distance:])
        for short, long in (left, left + distance), (left + distance, left):
            goes_on = waiting[short] & (common >= lengths[short] - cue) & (lengths[long] >= lengths[short] + GOES_ON)
            continued.append(distinct.order[np.stack([short[goes_on], long[goes_on]])])
            waiting[short[goes_on]] = False
    return tree.order[np.stack([copies, copies + 1])], np.concatenate(continued, axis=1)


def _telling(values: Ints) -> Ints:
    """Return the values that several rows have, but not most; and ``NO_GROUP`` for the others."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where((counts[places] > 1) & (2 * counts[places] <= len(values)), values, NO_GROUP)


def _equal(values: Ints) -> Ints:
    """Return pairs that join each row to the first with its value."""
    _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    rows = np.flatnonzero(values != NO_GROUP)
    return np.stack([rows, firsts[places[rows]]])


def _components(pairs: Ints, count: int) -> Ints:
    """Components are numbered in the order of their first rows."""
    graph = coo_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)

"""Which prefixes to keep from call to call, when someone else has cut the step into calls.

With the calls ``a b c x | p q`` and ``a b c y | a b z``::

    kept     [a b c]
    call 1   [x] sees a b c; [p q] sees nothing earlier
    call 2   [y] sees a b c; [z] sees a b
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from snugpack.plan.batches import Forest, build_forest
from snugpack.plan.parts import runs_of
from snugpack.plan.prefixes import common_length, find_prefixes
from snugpack.plan.sample import NOTHING, Ints, TokenPath


@dataclass(frozen=True, eq=False)
class Uses:
    """The forest of a step's paths, and for each of its tokens the number of calls that hold it."""

    forest: Forest
    counts: Ints
    calls: int

    @classmethod
    def count(cls, paths: Sequence[TokenPath], calls: Sequence[int]) -> "Uses":
        """``calls`` numbers the call of each path, from 0."""
        forest = build_forest(paths)
        size, owners = len(forest.tokens), np.repeat(calls, [len(path) for path in paths])
        pairs = np.unique(owners * size + np.concatenate(forest.places))
        return cls(forest, np.bincount(pairs % size, minlength=size), len(set(calls)))

    def only_on(self, members: Sequence[int]) -> "Uses":
        """Return the uses of the tokens on these paths. No other token counts as used."""
        on_them = np.zeros(len(self.counts), dtype=bool)
        on_them[np.concatenate([NOTHING, *(self.forest.places[member] for member in members)])] = True
        return replace(self, counts=self.counts * on_them)

    def most_used(self, room: int | None = None) -> np.ndarray:
        """Mark at most ``room`` of the tokens that several calls hold. A marked token's prefix is marked too."""
        order = np.argsort(-self.counts, kind="stable")[:room]  # a token comes after those before it on its path
        marked = np.zeros(len(self.counts), dtype=bool)
        marked[order[self.counts[order] > 1]] = True
        return marked

    def is_worth_keeping(self, marked: np.ndarray, least_saving: float, pass_cost: int) -> bool:
        """Whether keeping these tokens pays for their pass, and for the layout's own cost in every call."""
        saved = int((self.counts[marked] - 1).sum())
        return saved > max(pass_cost, least_saving * (self.counts.sum() + pass_cost * self.calls))

    def prefix_lengths(self, marked: np.ndarray) -> list[int]:
        return [int(marked[places].sum()) for places in self.forest.places]


def idle_apart(paths: Sequence[TokenPath], idle: Sequence[bool], known: Sequence[int], cost: int) -> list[list[int]]:
    """Return the members of one pass, or of two if the ``idle`` paths' backward costs more than a second forward.

    A path's first ``known`` tokens are kept, and cost nothing. ``cost`` is the price of a pass, in tokens.
    """
    everyone = list(range(len(paths)))
    groups = [[member for member in everyone if idle[member] == kind] for kind in (False, True)]
    if not all(groups):
        return [everyone]

    def new_tokens(members: list[int]) -> int:
        starts = [paths[member].take(slice(known[member])) for member in members]
        return find_prefixes([paths[member] for member in members]).cost() - find_prefixes(starts).cost()

    together, (busy, resting) = new_tokens(everyone), map(new_tokens, groups)
    spared, repeated = together - busy, busy + resting - together
    return groups if spared > repeated + cost // 2 else [everyone]


class PrefixIndex:
    """Finds the longest start of a path that some kept forest holds. All paths have the same columns."""

    def __init__(self, forests: Sequence[Forest], paths: Sequence[Sequence[TokenPath]]) -> None:
        entries = [
            (_key(path), number, places)
            for number, (forest, own) in enumerate(zip(forests, paths, strict=True))
            for path, places in zip(own, forest.places, strict=True)
        ]
        self._entries = sorted(entries, key=lambda entry: entry[0])
        self._keys = [key for key, _, _ in self._entries]

    def find(self, path: TokenPath) -> tuple[int, Ints]:
        """Return the forest's number, and where those tokens stand in it."""
        key, width = _key(path), 1 + len(path.columns)
        rank = bisect_left(self._keys, key)
        found = [(0, NOTHING)]
        for other, number, places in self._entries[max(0, rank - 1) : rank + 1]:
            equal = common_length(np.frombuffer(key, np.int64), np.frombuffer(other, np.int64))
            found.append((number, places[: equal // width]))
        return max(found, key=lambda one: len(one[1]))


def _key(path: TokenPath) -> bytes:
    columns = [path.columns[name] for name in sorted(path.columns)]
    return np.stack([path.tokens, *columns], axis=1).astype(np.int64).tobytes()


def after_kept(whole: Forest, starts: Sequence[tuple[int, Ints]]) -> tuple[Forest, dict[int, Ints]]:
    """Return the forest without the tokens that are kept, and the tokens of each kept forest that it sees instead.

    ``starts`` has what ``PrefixIndex.find`` gave for each path. The new forest's places count the kept tokens too.
    """
    source, token = np.full((2, len(whole.tokens)), -1)
    for places, (number, kept) in zip(whole.places, starts, strict=True):
        source[places[: len(kept)]], token[places[: len(kept)]] = number, kept
    if (source >= 0).all():
        source[-1] = -1  # a pass needs a token, and nothing sees the last
    order = np.argsort(source, kind="stable")
    own, earlier = np.split(order, [np.count_nonzero(source < 0)])
    local = np.argsort(order)
    offsets, sees = runs_of(whole, own, local)
    forest = replace(
        whole,
        tokens=whole.tokens[own],
        columns={name: values[own] for name, values in whole.columns.items()},
        places=[local[places] for places in whole.places],
        positions=whole.positions[own],
        offsets=offsets,
        sees=sees,
        earlier=whole.positions[earlier],
    )
    return forest, {number: token[source == number] for number in np.unique(source[earlier]).tolist()}

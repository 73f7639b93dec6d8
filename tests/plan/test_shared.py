"""Which prefixes are kept from call to call, against sets of prefixes."""

from collections import Counter

import numpy as np
import pytest

from snugpack.plan.batches import build_forest
from snugpack.plan.sample import TokenPath
from snugpack.plan.shared import PrefixIndex, Uses, after_kept, idle_apart
from tests.oracle import random_tree


def prefixes(row):
    return [tuple(row[: end + 1]) for end in range(len(row))]


def paths_of(rows):
    return [TokenPath(np.array(row)) for row in rows]


@pytest.mark.parametrize("seed", range(30))
def test_what_is_kept_saves_the_most_that_its_room_allows(seed):
    rng = np.random.default_rng(seed)
    rows = [row["input_ids"] for row in random_tree(rng, 12)]
    calls, room = rng.integers(4, size=12).tolist(), int(rng.integers(60))
    counts = Counter(
        one for _, one in {(call, one) for call, row in zip(calls, rows, strict=True) for one in prefixes(row)}
    )
    uses = Uses.count(paths_of(rows), calls)
    lengths = uses.prefix_lengths(uses.most_used(room))
    kept = {one for row, length in zip(rows, lengths, strict=True) for one in prefixes(row[:length])}
    best = sorted((count for count in counts.values() if count > 1), reverse=True)[:room]
    assert sorted((counts[one] for one in kept), reverse=True) == best


@pytest.mark.parametrize("seed", range(30))
def test_each_token_of_a_call_sees_its_own_row_and_nothing_kept_is_computed(seed):
    rng = np.random.default_rng(seed)
    rows = [row["input_ids"] for row in random_tree(rng, 12)]
    starts = [paths_of(row[: rng.integers(1, len(row) + 1)] for row in part) for part in (rows[:4], rows[4:8])]
    forests, call = list(map(build_forest, starts)), paths_of(rows[n] for n in rng.permutation(12)[:4])
    index = PrefixIndex(forests, starts)
    forest, seen = after_kept(build_forest(call), [index.find(path) for path in call])
    tokens = np.concatenate([forest.tokens, *(forests[number].tokens[own] for number, own in seen.items())])
    assert [tokens[places].tolist() for places in forest.places] == [path.tokens.tolist() for path in call]
    computed = [
        one
        for start, end, sees in zip(forest.offsets, forest.offsets[1:], forest.sees, strict=False)
        for one in prefixes(tokens[np.r_[sees, start:end]].tolist())[len(sees) :]
    ]
    kept = {one for own in starts for path in own for one in prefixes(path.tokens.tolist())}
    new = {one for path in call for one in prefixes(path.tokens.tolist())} - kept
    assert sorted(computed) == sorted(new) if new else len(computed) == 1


def test_idle_rows_get_a_pass_only_if_their_backward_costs_more_than_it():
    paths = paths_of([[1, 2, 3, 4], [1, 2, 5, 6, 7, 8, 9]])
    assert idle_apart(paths, [False, True], [0, 0], 4) == [[0], [1]]
    assert idle_apart(paths, [False, True], [0, 0], 6) == [[0, 1]]
    assert idle_apart(paths, [False, True], [2, 2], 6) == [[0], [1]]

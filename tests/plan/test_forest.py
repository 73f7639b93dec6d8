import numpy as np
import pytest

from snugpack.plan.batches import build_forest, build_padded, build_shared_rows
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath, View


def random_paths(rng, views=False):
    """Two tokens and short paths, so that prefixes, duplicates and prefixes of whole paths are all common."""
    paths = []
    for _ in range(rng.integers(1, 10)):
        tokens = rng.integers(2, size=rng.integers(1, 9))
        starts = sorted(set(rng.integers(1, 9, size=2 * views).tolist()))
        own = tuple(View(start, np.flatnonzero(rng.random(start) < 0.3)) for start in starts if start < len(tokens))
        paths.append(TokenPath.causal(tokens, np.where(rng.random(len(tokens)) < 0.5, rng.integers(3), -100), own))
    return paths


def meaning_alone(path, position):
    """All that a token's output can depend on: itself, its position, and the meanings of what it sees."""
    hidden = next((view.hidden for view in reversed(path.views) if view.start <= position), [])
    return (path.tokens[position], position, tuple(meaning_alone(path, p) for p in range(position) if p not in hidden))


def meaning_in(forest, node):
    run = np.searchsorted(forest.offsets, node, side="right") - 1
    seen = [*forest.sees[run], *range(forest.offsets[run], node)]
    return (forest.tokens[node], forest.positions[node], tuple(meaning_in(forest, other) for other in seen))


def test_the_documented_example():
    forest = build_forest([TokenPath.causal(tokens) for tokens in ([1, 2, 3], [1, 2, 4, 5], [8, 9])])
    assert forest.tokens.tolist() == [1, 2, 3, 4, 5, 8, 9]
    assert forest.positions.tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert forest.offsets.tolist() == [0, 3, 5, 7]
    assert [sees.tolist() for sees in forest.sees] == [[], [0, 1], []]


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("share", [False, True])
def test_every_supervised_token_is_predicted_from_exactly_its_own_context(share, views):
    for seed in range(150):
        paths = random_paths(np.random.default_rng(seed), views)
        forest = build_forest(paths, share=share)
        reads = forest.predictions
        actual = [(meaning_in(forest, reads.at[slot]), reads.targets[slot]) for slot in reads.slots]
        assert actual == [
            (meaning_alone(p, at), target) for p in paths for at, target in zip(p.at, p.targets, strict=True)
        ]


def test_a_forest_has_one_token_for_each_distinct_prefix():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        paths = random_paths(rng)
        prefixes = find_prefixes(paths)
        ranks = np.flatnonzero(rng.random(len(paths)) < 0.6)
        some = [paths[index] for index in prefixes.order[ranks]]
        for chosen, cost in (
            (paths, len(build_forest(paths).tokens)),
            (paths, prefixes.cost()),
            (some, prefixes.cost(ranks)),
        ):
            assert cost == len({tuple(path.tokens[: n + 1]) for path in chosen for n in range(len(path))})


def test_each_cell_of_shared_rows_is_copied_from_one_with_the_same_prefix():
    for seed in range(150):
        paths = random_paths(np.random.default_rng(seed))
        rows = build_shared_rows(paths)
        prefixes = {
            cell: tuple(path.tokens[: n + 1])
            for path, cells in zip(paths, rows.places, strict=True)
            for n, cell in enumerate(cells)
        }
        assert all(prefixes[rows.distinct[rows.copies[cell]]] == prefix for cell, prefix in prefixes.items())
        assert rows.computed == len(set(prefixes.values()))


def test_tokens_merge_only_where_their_columns_agree_too():
    paths = [TokenPath(np.array([1, 2, 3]), columns={"kind": np.array(kinds)}) for kinds in ([0, 0, 7], [0, 7, 7])]
    forest = build_forest([*paths, TokenPath(np.array([1, 2]))])
    assert sorted(zip(forest.tokens, forest.columns["kind"], strict=True)) == [(1, 0), (2, 0), (2, 7), (3, 7), (3, 7)]


def test_padded_rows_read_the_same_tokens():
    paths = [TokenPath.causal([5, 6, 7], [-100, -100, 7]), TokenPath.causal([8, 9])]
    padded = build_padded(paths, pad_id=1)
    assert padded.tokens.tolist() == [[5, 6, 7], [8, 9, 1]]
    assert (padded.predictions.at.tolist(), padded.predictions.targets.tolist()) == ([1, 3], [7, 9])

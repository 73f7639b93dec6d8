from functools import partial
from itertools import product

import numpy as np
import pytest

from snugpack.plan.batches import build_forest, build_padded
from snugpack.plan.bins import fewest_bins
from snugpack.plan.cuts import cut_flat, cut_padded, cut_rows, cut_tree
from snugpack.plan.deal import deal_by_cost, deal_paths
from snugpack.plan.order import grouped_steps
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath
from tests.oracle import random_rows

cut_shared_rows = partial(cut_rows, cell_cost=0.3, pass_cost=8)


def paths_of(count, seed):
    return [TokenPath.causal(row["input_ids"]) for row in random_rows(count, seed)]


def test_bins_are_as_few_as_brute_force_finds():
    rng = np.random.default_rng(0)
    for sizes in [[7, 7, 6, 6, 6, 8], *(rng.integers(4, 12, size=7).tolist() for _ in range(40))]:
        bins = fewest_bins(sizes, 20)
        assert sorted(index for members in bins for index in members) == list(range(len(sizes)))
        assert all(sum(sizes[index] for index in members) <= 20 for members in bins)
        fewer = product(range(len(bins) - 1), repeat=len(sizes))
        assert all(np.bincount(places, sizes).max() > 20 for places in fewer)


@pytest.mark.parametrize("cut", [cut_flat, cut_tree, cut_padded, cut_shared_rows])
def test_every_path_is_in_one_pass_and_no_pass_is_over_the_budget(cut):
    for seed in range(100):
        paths, budget = paths_of(1 + seed % 30, seed), 20 + 3 * seed
        cuts = cut(paths, budget)
        assert sorted(index for one in cuts for index in one.members) == list(range(len(paths)))
        assert len(cut_tree(paths, budget)) <= len(cuts)
        for one in cuts:
            members = [paths[index] for index in one.members]
            assert (
                one.tokens
                == (
                    build_padded(members)
                    if cut in (cut_padded, cut_shared_rows)
                    else build_forest(members, share=one.share)
                ).tokens.size
            )
            assert one.tokens <= budget or len(members) == 1


def test_rows_are_cut_by_prefix_where_that_shares_and_by_length_where_nothing_does():
    families = [TokenPath.causal([n % 2] * 40 + [n] * (n // 2)) for n in range(8)]
    assert sorted(sorted(cut.members) for cut in cut_shared_rows(families, 180)) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    strangers = [TokenPath.causal([n] * (5 + 40 * (n % 2))) for n in range(8)]
    assert sorted(cut.tokens for cut in cut_shared_rows(strangers, 180)) == [20, 180]


def test_many_answers_to_one_long_prompt_share_a_pass():
    paths = [TokenPath.causal([*range(4000), 5000 + n, 1, 2]) for n in range(64)]
    assert [one.tokens for one in cut_tree(paths, 4096)] == [4096, 4096]


def test_sharing_that_saves_too_little_is_skipped_unless_it_saves_a_pass():
    paths = [TokenPath.causal([1, n, *range(18)]) for n in range(5)]
    assert [(one.share, one.tokens) for one in cut_tree(paths, 100, least_saving=0.1)] == [(False, 100)]
    assert [(one.share, one.tokens) for one in cut_tree(paths, 99, least_saving=0.1)] == [(True, 96)]


def test_grouped_steps_keep_families_whole_and_reshuffle_them():
    paths = [TokenPath.causal([family, family, member]) for member in range(4) for family in range(10)]
    epochs = [grouped_steps(find_prefixes(paths), 12, seed=0, epoch=epoch) for epoch in (0, 0, 1)]
    for steps in epochs:
        assert sorted(index for step in steps for index in step) == list(range(40))
        assert [len({index % 10 for index in step}) for step in steps] == [3, 3, 3, 1]
    assert epochs[0] == epochs[1]
    assert {frozenset(step) for step in epochs[0]} != {frozenset(step) for step in epochs[2]}


def test_dealing_gives_each_path_once_and_never_a_busier_process_than_dealing_by_length():
    for seed in range(40):
        paths, processes = paths_of(1 + seed, seed), 2 + seed % 5
        hands = deal_paths(paths, processes, share=True)
        assert len(hands) == processes
        assert sorted(index for hand in hands for index in hand) == list(range(len(paths)))
        by_length = deal_by_cost([len(path) for path in paths], processes)
        assert max(len(build_forest([paths[i] for i in hand]).tokens) for hand in hands) <= max(
            sum(len(paths[i]) for i in hand) for hand in by_length
        )


def test_dealing_keeps_a_shared_prompt_on_one_process():
    paths = [TokenPath.causal([family] * 50 + [member]) for member in range(4) for family in range(3)]
    assert sorted(deal_paths(paths, 3, share=True)) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]

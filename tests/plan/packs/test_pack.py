import json
import os
from functools import cache
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linprog

import snugpack
from snugpack import SnugpackError
from snugpack.plan.packs import advice, programme
from snugpack.plan.packs.greedy import longest_pack_first, shortest_pack_first
from snugpack.plan.packs.histogram import Histogram
from snugpack.plan.packs.least_squares import least_squares

ALGORITHMS = ["best", "bfd", "spfhp", "lpfhp", "nnlshp"]


def checked(lengths, capacity, **options):
    """Pack, and assert everything that holds for any algorithm."""
    lengths = np.asarray(lengths)
    packs = snugpack.pack(lengths, capacity, **options)
    assert sorted(packs.indices.tolist()) == list(range(len(lengths)))
    depth = options.get("max_per_pack") or capacity
    if options.get("algorithm") == "nnlshp":
        depth = min(depth, 3)
    assert all(1 <= len(one) <= depth and lengths[one].sum() <= capacity for one in packs)
    assert packs.fill == pytest.approx(lengths.sum() / (len(packs) * capacity))
    assert -(-lengths.sum() // capacity) <= packs.lower_bound <= len(packs)
    return packs


def naive_best_fit(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [load for load in loads if load + length <= capacity]
        if fitting:
            loads.remove(max(fitting))
        loads.append(max(fitting, default=0) + length)
    return sorted(loads)


def true_minimum(lengths, capacity, depth):
    @cache
    def fewest(rest):
        if not rest:
            return 0
        first, others = rest[0], rest[1:]
        splits = (
            ([x for i, x in enumerate(others) if mask >> i & 1], [x for i, x in enumerate(others) if not mask >> i & 1])
            for mask in range(2 ** len(others))
        )
        return 1 + min(
            fewest(tuple(out)) for mates, out in splits if len(mates) < depth and first + sum(mates) <= capacity
        )

    return fewest(tuple(sorted(lengths)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("capacity", [1, 2, 3, 7, 8, 9, 31, 32, 33, 127, 128, 129])
def test_every_index_appears_once_and_no_pack_overflows(algorithm, capacity):
    rng = np.random.default_rng(capacity)
    for depth in None, 1, 2, 3, 5:
        lengths = rng.integers(1, max(1, capacity // rng.integers(1, 4)) + 1, rng.integers(1, 200))
        checked([*lengths, 1, capacity], capacity, algorithm=algorithm, max_per_pack=depth)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("capacity", [511, 512, 513, 4095, 4096, 65_537, 131_072, 2**31 - 1])
def test_long_capacities_hold_too(algorithm, capacity):
    lengths = [*np.random.default_rng(capacity).integers(capacity // 5, capacity // 2, 6).repeat(7), 1, capacity]
    for depth in [2] if algorithm == "nnlshp" and capacity != 4095 else [None, 3]:
        checked(lengths, capacity, algorithm=algorithm, max_per_pack=depth)


@pytest.mark.parametrize("seed", range(20))
def test_bfd_loads_its_packs_as_the_textbook_algorithm_does(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(2, 300))
    lengths = rng.integers(1, rng.integers(2, capacity + 2), 300)
    packs = checked(lengths, capacity, algorithm="bfd")
    assert sorted(lengths[one].sum() for one in packs) == naive_best_fit(lengths.tolist(), capacity)


@pytest.mark.parametrize("merged", [False, True])
def test_the_bound_is_never_above_the_true_minimum_and_best_never_above_bfd(merged, monkeypatch):
    if merged:
        monkeypatch.setattr(programme, "KINDS", 3)
        monkeypatch.setattr(programme, "CELLS", 2**11)
    rng = np.random.default_rng(0)
    for _ in range(120):
        capacity, depth = int(rng.integers(10, 100)), [None, 2, 3, 4][rng.integers(4)]
        lengths = rng.integers(capacity // 8, capacity * 3 // 5, 9)
        best, bfd = (checked(lengths, capacity, algorithm=name, max_per_pack=depth) for name in ("best", "bfd"))
        minimum = true_minimum(lengths.tolist(), capacity, depth or 9)
        assert bfd.lower_bound <= best.lower_bound <= minimum <= len(best) <= len(bfd)


@pytest.mark.parametrize("depth", [2, 3, 5])
def test_the_bound_is_the_optimum_of_the_programme_over_all_patterns(depth):
    rng = np.random.default_rng(depth)
    sizes, counts = np.arange(10, 30, 2) + rng.integers(0, 2, 10), rng.integers(100, 2000, 10)
    patterns = [
        np.bincount(kinds, minlength=10)
        for count in range(1, depth + 1)
        for kinds in combinations_with_replacement(range(10), count)
        if sizes[list(kinds)].sum() <= 50
    ]
    optimum = linprog(np.ones(len(patterns)), -np.transpose(patterns), -counts).fun
    packs = checked(sizes.repeat(counts), 50, max_per_pack=depth)
    assert packs.lower_bound == np.ceil(optimum - 1e-6)
    assert len(packs) <= optimum + len(sizes)


def test_best_solves_the_case_on_which_best_fit_is_worst():
    lengths = np.repeat([51, 27, 26, 23], [600, 600, 600, 1200])
    assert len(checked(lengths, 100, algorithm="bfd")) == 1100
    best = checked(lengths, 100)
    assert len(best) == best.lower_bound == 900


def test_best_gains_on_bfd_when_lengths_are_merged_into_classes():
    lengths = np.random.default_rng(0).normal(1400, 200, 20_000).astype(int)
    best, bfd = checked(lengths, 4096), checked(lengths, 4096, algorithm="bfd")
    assert len(best) < 0.96 * len(bfd)
    assert len(best) < 1.01 * best.lower_bound


def test_best_spreads_short_samples_when_depth_binds():
    lengths = np.repeat([32_768, 100], [400, 6000])  # one long sample and 15 short ones make a pack
    assert len(checked(lengths, 65_536, algorithm="bfd", max_per_pack=16)) == 575
    assert len(checked(lengths, 65_536, max_per_pack=16)) == 400


def test_running_out_of_work_still_gives_sound_packs(monkeypatch):
    monkeypatch.setattr(programme, "SIMPLEX", 0)
    lengths = np.random.default_rng(0).normal(170, 25, 3000).astype(int)
    assert len(checked(lengths, 512)) <= len(checked(lengths, 512, algorithm="bfd"))


def test_a_seed_repeats_and_another_changes_order_and_partners_only():
    lengths = np.random.default_rng(0).integers(1, 65, 5000)
    first, again, other = (snugpack.pack(lengths, 64, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.indices, again.indices)
    assert len(first) == len(other)
    partners = [{frozenset(one.tolist()) for one in packs if len(one) > 1} for packs in (first, other)]
    assert len(partners[0] & partners[1]) < len(first) / 10


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_packs_are_sorted_neither_by_length_nor_by_index(algorithm):
    lengths = np.random.default_rng(0).integers(1, 65, 5000)
    packs = snugpack.pack(lengths, 64, algorithm=algorithm)
    for measure in [lengths[one].max() for one in packs], [one[0] for one in packs]:
        assert abs(np.corrcoef(measure, np.arange(len(packs)))[0, 1]) < 0.08


def test_packs_are_a_sequence_of_index_arrays():
    packs = snugpack.pack([5, 3, 8, 4, 4], 8)
    assert sorted(sorted(one.tolist()) for one in packs) == [[0, 1], [2], [3, 4]]
    assert np.array_equal(packs[-1], packs.indices[packs.offsets[2] :])
    assert np.array_equal(np.concatenate(packs[1:]), packs.indices[packs.offsets[1] :])
    assert (packs.fill, packs.lower_bound) == (1, 3)
    with pytest.raises(IndexError):
        packs[3]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("empty", [[], (), np.array([])])
def test_no_lengths_give_no_packs(algorithm, empty):
    packs = snugpack.pack(empty, 8, algorithm=algorithm)
    assert (list(packs), packs.offsets.tolist(), packs.lower_bound) == ([], [0], 0)


@pytest.mark.parametrize("kind", [list, tuple, np.uint8, np.int32, np.uint64, np.float32])
def test_any_container_of_whole_numbers_gives_the_same_packs(kind):
    lengths = [200, 100, 250, 50, 150]
    given = kind(lengths) if kind in (list, tuple) else np.array(lengths, kind)
    assert np.array_equal(snugpack.pack(given, 300).indices, snugpack.pack(np.array(lengths), 300).indices)


@pytest.mark.parametrize("bad", [0, -3, 9, 2**70, 2.5, float("nan"), float("inf"), "4", None, [1, 2]])
def test_a_bad_length_is_refused_by_index(bad):
    with pytest.raises(SnugpackError, match="index 2 "):
        snugpack.pack([1, 8, bad, 3], 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity=0"),
        ({"capacity": 8.5}, "capacity=8.5"),
        ({"capacity": 2**31}, "over the limit"),
        ({"max_per_pack": 0}, "max_per_pack=0"),
        ({"algorithm": "ffd"}, "not one of best, bfd"),
        ({"seed": -1}, "seed=-1"),
        ({"lengths": np.ones((2, 2), int)}, "flat list"),
        ({"lengths": 3}, "flat list"),
    ],
)
def test_a_bad_argument_is_refused_by_name(options, message):
    with pytest.raises(SnugpackError, match=message):
        snugpack.pack(**{"lengths": [1], "capacity": 8, **options})


def test_advice_gives_the_factor_and_both_remedies():
    text = advice(samples=200, packs=100, packs_per_step=32, betas=(0.9, 0.999))
    for part in "factor 2.00", "about 64 samples", "16 packs a step", "adam_beta1=0.81 ", "adam_beta2=0.998001":
        assert part in text
    assert "beta" not in advice(100, 100, 32, (0.9, 0.999))


@pytest.fixture(scope="module")
def wikipedia():
    if "SNUGPACK_DATA" not in os.environ:
        pytest.skip("SNUGPACK_DATA is not set")
    file = Path(os.environ["SNUGPACK_DATA"], "lengths-wikipedia-512.json")
    counts = np.array(list(json.loads(file.read_text())["counts_by_length"].values()))
    return Histogram(np.flatnonzero(counts) + 1, counts[counts > 0])


def packs_of(patterns, histogram, depth):
    per_pattern = np.diff(patterns.offsets)
    assert np.array_equal(np.bincount(patterns.kinds, patterns.repeats.repeat(per_pattern)), histogram.counts)
    assert np.add.reduceat(histogram.sizes[patterns.kinds], patterns.offsets[:-1]).max() <= 512
    assert per_pattern.max() <= depth
    return patterns.packs


@pytest.mark.parametrize(
    ("algorithm", "depth", "fill"),
    [
        (shortest_pack_first, 2, 80.5),
        (shortest_pack_first, 3, 89.4),
        (shortest_pack_first, 8, 98.9),
        (shortest_pack_first, 512, 99.6),
        (longest_pack_first, 512, 99.95),
        (least_squares, 3, 99.75),
    ],
)
def test_the_papers_algorithms_reach_its_fill_on_wikipedia(wikipedia, algorithm, depth, fill):
    packs = packs_of(algorithm(wikipedia, 512, depth), wikipedia, depth)
    assert 100 * wikipedia.tokens / (512 * packs) == pytest.approx(fill, abs=0.05)


@pytest.mark.parametrize(("depth", "optimum", "target"), [(3, 8_143_829, 8_144_000), (512, 8_135_727, 8_135_900)])
def test_best_comes_within_two_hundred_packs_of_the_proven_bound_on_wikipedia(wikipedia, depth, optimum, target):
    patterns, bound = programme.near_minimum(wikipedia, 512, depth)
    assert bound == optimum
    assert packs_of(patterns, wikipedia, depth) <= target

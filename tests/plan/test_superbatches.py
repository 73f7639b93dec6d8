import json
from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import pytest

from snugpack import SnugpackError, superbatches
from snugpack.plan import remainders


def expand(counts):
    return [size for size, count in enumerate(counts) for _ in range(count)]


def flat(step):
    return [index for one in step for index in one]


def passes(steps):
    return sum(map(len, steps))


def check(steps, sizes, batch_size):
    assert sorted(index for step in steps for index in flat(step)) == list(range(len(sizes)))
    assert all(len(flat(step)) == batch_size for step in steps[:-1])
    assert all(len({sizes[index] for index in one}) == 1 for step in steps for one in step)


def fewest_by_trying_every_step(counts, batch_size):
    """Knows nothing of remainders or groups: every way to fill the next step is tried."""

    @cache
    def fewest(left):
        if sum(left) <= batch_size:
            return len(left)
        return min(
            sum(map(bool, taken)) + fewest(tuple(sorted(a - b for a, b in zip(left, taken, strict=True) if a > b)))
            for taken in product(*(range(min(count, batch_size) + 1) for count in left))
            if sum(taken) == batch_size
        )

    return fewest(tuple(sorted(counts)))


def fewest_by_trying_every_order(counts, batch_size):
    """Buckets laid end to end and cut into steps, in every order."""

    @cache
    def fewest(left):
        at = (sum(counts) - sum(left)) % batch_size
        options = (-(-(at + c) // batch_size) + fewest(left[:i] + left[i + 1 :]) for i, c in enumerate(left))
        return min(options, default=0)

    return fewest(tuple(sorted(counts)))


def test_leftovers_of_two_buckets_share_a_step():
    sizes = list("aaabbbbccccc")
    steps = superbatches(sizes, 2)
    spelled = sorted(sorted("".join(sizes[index] for index in one) for one in step) for step in steps)
    assert spelled == [["a", "c"], ["aa"], ["bb"], ["bb"], ["cc"], ["cc"]]


def test_passes_are_as_few_as_brute_force_finds():
    rng = np.random.default_rng(0)
    for _ in range(150):
        counts, batch_size = rng.integers(1, 9, rng.integers(1, 6)).tolist(), int(rng.integers(1, 8))
        steps = superbatches(expand(counts), batch_size, seed=1)
        check(steps, expand(counts), batch_size)
        assert passes(steps) == fewest_by_trying_every_step(counts, batch_size), (counts, batch_size)


@pytest.mark.parametrize("search", ["subsets", "flow"])
def test_each_search_finds_the_minimum_where_greed_does_not(search, monkeypatch):
    rng = np.random.default_rng(1)
    sizes = [8, 12, 16, 24, 32] if search == "flow" else [8, 12, 16, 24, 100, 512]
    cases = [(rng.integers(size // 6, size * 2 // 3, 12).tolist(), size) for size in sizes for _ in range(6)]
    best = [fewest_by_trying_every_order(*case) for case in cases]

    def planned():
        remainders.group_remainders.cache_clear()
        plans = [superbatches(expand(counts), size) for counts, size in cases]
        remainders.group_remainders.cache_clear()
        for steps, (counts, size) in zip(plans, cases, strict=True):
            check(steps, expand(counts), size)
        return list(map(passes, plans))

    monkeypatch.setattr(remainders, "_MOST_SUBSETS" if search == "flow" else "_MOST_ARCS", 0)
    assert planned() == best
    monkeypatch.setattr(remainders, "_MOST_ARCS" if search == "flow" else "_MOST_SUBSETS", 0)
    assert sum(planned()) > sum(best)


@pytest.mark.parametrize("batch_size", [1, 7, 32, 256, 1000, 10**12])
def test_every_image_appears_once_among_many_buckets(batch_size):
    sizes = np.random.default_rng(2).zipf(1.3, 5000).clip(max=400).tolist()
    check(superbatches(sizes, batch_size), sizes, batch_size)


@pytest.mark.parametrize(
    ("name", "snap", "fewest"), [("autocropped", 1, 24), ("uncropped", 1, 56), ("uncropped", 8, 29)]
)
def test_real_folders_take_21_steps(shared_data, name, snap, fewest):
    histogram = json.loads((shared_data / "image-sizes.json").read_text())[name]
    sizes = [tuple(int(side) // snap for side in size.split("x")) for size in Counter(histogram).elements()]
    steps = superbatches(sizes, 8)
    check(steps, sizes, 8)
    assert (len(steps), passes(steps)) == (21, fewest)


def test_huge_data_of_mostly_rare_sizes_gives_no_bucket_a_second_pass():
    counts = np.random.default_rng(3).geometric(0.4, 45_000).tolist()
    steps = superbatches(expand(counts), 32)
    check(steps, expand(counts), 32)
    assert sum(counts) > 100_000 and passes(steps) == len(counts)


def test_the_plan_depends_on_seed_and_epoch_alone():
    sizes = expand([11, 13, 6])
    assert superbatches(sizes, 4, seed=3, epoch=2) == superbatches(sizes, 4, seed=3, epoch=2)
    assert superbatches(sizes, 4, seed=3, epoch=2) != superbatches(sizes, 4, seed=2, epoch=3)


def test_every_image_takes_its_turn_as_a_leftover():
    plans = [superbatches(expand([5, 7]), 4, epoch=epoch) for epoch in range(60)]
    assert {index for steps in plans for step in steps if len(step) > 1 for index in flat(step)} == set(range(12))


def test_resampled_steps_are_full_and_of_one_size():
    sizes = expand([9, 3, 1, 8])
    seen = Counter()
    for epoch in range(1500):
        steps = superbatches(sizes, 4, epoch=epoch, leftovers="resample")
        assert [[len(one) for one in step] for step in steps] == [[4]] * 6
        assert all(len({sizes[index] for index in one}) == 1 for (one,) in steps)
        seen.update(sizes[index] for (one,) in steps for index in one)
    # Two steps are drawn, from the buckets in proportion to their leftovers 1, 3, 1 and 0.
    assert [seen[size] / 1500 for size in range(4)] == pytest.approx([9.6, 4.8, 1.6, 8], abs=0.2)


@pytest.mark.parametrize("counts", [[4, 8], [1]])
def test_resampling_works_with_no_leftovers_and_with_nothing_else(counts):
    steps = superbatches(expand(counts), 4, leftovers="resample")
    assert {index for step in steps for index in flat(step)} == set(range(sum(counts)))


def test_a_budget_splits_passes_and_leaves_steps_alone():
    sizes = [(4, 4)] * 16 + [(8, 5)] * 8 + [(20, 20)] * 8
    steps = superbatches(sizes, 8, budget=120)
    assert list(map(flat, steps)) == list(map(flat, superbatches(sizes, 8)))
    assert sorted(sorted(map(len, step)) for step in steps) == [[1] * 8, [2, 3, 3], [4, 4], [4, 4]]


def test_arrays_of_sizes_plan_as_tuples_do():
    sizes = [(4, 4), (8, 4), (4, 4), (8, 4), (4, 8)]
    assert superbatches(np.array(sizes), 2) == superbatches(iter(sizes), 2) == superbatches(sizes, 2)
    assert superbatches([], 2) == []


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ("ab", {"batch_size": 0}, "batch_size=0"),
        ("ab", {"batch_size": 2.5}, "batch_size=2.5"),
        ("ab", {"batch_size": 2, "seed": -1}, "seed=-1"),
        ("ab", {"batch_size": 2, "leftovers": "drop"}, "mix, resample"),
        ("ab", {"batch_size": 2, "budget": 9}, "but one is 'a'"),
        ([[4, 4]], {"batch_size": 2}, "hashable"),
    ],
)
def test_a_mistake_is_named(sizes, options, message):
    with pytest.raises(SnugpackError, match=message):
        superbatches(sizes, **options)

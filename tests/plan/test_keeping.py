"""The walk that keeps prefixes, on random trees."""

import numpy as np
import pytest

from snugpack.layouts.forest import ForestLayout
from snugpack.plan.keeping import MOST_LEVELS
from snugpack.plan.planner import Step, plan_step
from snugpack.plan.sample import Sample, TokenPath
from tests.oracle import random_tree


def planned(samples, budget, **options):
    step = Step(samples=[Sample(tuple(paths)) for paths in samples], budget=budget)
    return plan_step(step, ForestLayout(), np.ones(len(samples)), keep=True, **options)


def distinct(paths):
    nodes = {}
    for path in paths:
        node = None
        for token in path.needed().tokens.tolist():
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def predictions(plan):
    """For each path, the context and the target of all that is predicted for it, read from the passes alone."""
    kept, made = [], {}
    for one in plan.passes:
        forest = one.batch
        assert one.level <= len(kept)
        kept[one.level :] = [forest.tokens] * one.keeps
        keys = np.concatenate([forest.tokens, *kept[: one.level]])
        assert len(keys) == one.held
        slots = iter(forest.predictions.slots)
        for number, path in zip(one.numbers, one.paths, strict=True):
            for slot in (next(slots) for _ in path.at):
                at = forest.predictions.at[slot]
                run = np.searchsorted(forest.offsets, at, side="right") - 1
                seen = np.r_[forest.sees[run], forest.offsets[run] : at + 1]
                assert forest.key_positions[seen].tolist() == list(range(len(seen)))
                made.setdefault(number, []).append((keys[seen].tolist(), forest.predictions.targets[slot]))
    return made


def wanted(paths):
    contexts = ([(path.tokens[: at + 1].tolist(), path.labels[at + 1]) for at in path.at] for path in paths)
    return {number: own for number, own in enumerate(contexts) if own}


def test_every_prediction_is_made_once_within_the_budget_at_about_the_trees_cost():
    levels = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        paths = [TokenPath.causal(row["input_ids"], row["labels"]) for row in random_tree(rng, rng.integers(2, 20))]
        budget = int(max(map(len, paths)) * rng.choice([1, 1.25, 2]))
        plan = planned([[path] for path in paths], budget)
        assert predictions(plan) == wanted(paths)
        assert all(one.held <= budget for one in plan.passes) and plan.computed <= 1.1 * distinct(paths)
        levels |= {one.level for one in plan.passes}
    assert levels >= {0, 1, 2, 3}


def test_a_pair_is_scored_in_one_pass_or_in_two_that_follow_each_other():
    shapes = set()
    for seed in range(40):
        rng, pairs = np.random.default_rng(seed), []
        for prompt in (row["input_ids"] for row in random_tree(rng, 6)):
            answers = (rng.integers(3, size=rng.integers(1, 12)).tolist() for _ in "ab")
            pairs.append([TokenPath.causal(prompt + answer, [-100] * len(prompt) + answer) for answer in answers])
        paths = [path for pair in pairs for path in pair]
        plan = planned(pairs, budget := max(map(len, paths)) + seed % 8, whole_samples=True)
        assert predictions(plan) == wanted(paths) and all(one.held <= budget for one in plan.passes)
        numbers = np.array([number for one in plan.passes for number in one.numbers])
        assert len(numbers) == len(paths) and (numbers[1::2] == numbers[::2] + 1).all()
        assert all(len(one.numbers) == 1 or len(one.numbers) % 2 == 0 for one in plan.passes)
        shapes |= {(one.level > 0, len(one.numbers) == 1) for one in plan.passes}
    assert shapes >= {(True, True), (True, False)}


def test_an_episode_with_a_twig_at_every_turn_takes_few_passes():
    paths = [TokenPath.causal(np.r_[: 300 + 20 * turn, 5000:5020]) for turn in range(50)]
    plan = planned([[path] for path in paths], 1300 * 5 // 4)
    assert len(plan.passes) <= 6 and plan.computed <= 1.02 * distinct(paths)


def test_nesting_ends_at_its_limit():
    paths = [TokenPath.causal(np.r_[:depth, np.full(2000 - depth, 5000)]) for depth in range(0, 2000, 8)]
    plan = planned([[path] for path in paths], 2000)
    assert max(one.level for one in plan.passes) == MOST_LEVELS and all(one.held <= 2000 for one in plan.passes)


@pytest.mark.parametrize(("shared", "keeps"), [(2, False), (40, True)])
def test_a_short_prefix_is_repeated_rather_than_given_a_pass(shared, keeps):
    paths = [TokenPath.causal(np.r_[:shared, np.full(100, 1000 + n)]) for n in range(12)]
    assert any(one.keeps for one in planned([[path] for path in paths], 400).passes) == keeps

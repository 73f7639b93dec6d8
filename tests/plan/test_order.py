import tracemalloc

import numpy as np
import pytest

from snugpack import Packing
from snugpack.plan.order import grouped_steps, sort_rows
from snugpack.plan.prefixes import sort_keys
from tests.trainer.runs import arguments, packed_trainer


@pytest.mark.parametrize("seed", range(12))
def test_sorting_by_windows_gives_the_tree_of_whole_rows(seed):
    rng, keys = np.random.default_rng(seed), [np.zeros(0, dtype=np.int32)]
    for _ in range(80):
        stem = keys[rng.integers(len(keys))]
        tail = rng.choice([0, 1, 200, 256, 70_000], size=rng.choice([0, 1, 15, 16, 17, 90]))
        keys.append(
            np.concatenate([stem[: rng.choice([len(stem), rng.integers(len(stem) + 1)])], tail], dtype=np.int32)
        )
    actual, expected = sort_rows(len(keys), lambda rows: (keys[row] for row in rows)), sort_keys(keys)
    for name in "order", "lengths", "shared":
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist()


def test_rows_behind_a_long_prompt_are_grouped_without_being_held():
    def read(rows):
        return (np.repeat(np.int32([7, row % 50, row]), [20_000, 100, 5]) for row in rows)

    tracemalloc.start()
    steps = grouped_steps(sort_rows(400, read), 8, seed=0, epoch=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(len({row % 50 for row in step}) == 1 for step in steps)
    assert peak < 400 * 80_000 / 20


def test_a_run_resumes_with_rows_grouped_however_late_they_differ(tmp_path):
    rows = [
        {"input_ids": [3] * 1024 + [4 + n % 4] * 3 + [10 + n], "labels": [-100] * 1027 + [10 + n]} for n in range(8)
    ]

    def steps(count, resume):
        args = arguments(tmp_path, max_steps=count, per_device_train_batch_size=2, gradient_accumulation_steps=1)
        args.save_strategy, args.save_steps = "steps", 1
        trainer, seen = packed_trainer(args, train_dataset=rows, packing=Packing(order="grouped")), []
        plan = trainer.planner.plan
        trainer.planner.plan = lambda step: (
            seen.append([int(one.paths[0].tokens[-1]) - 10 for one in step.samples]) or plan(step)
        )
        trainer.train(resume_from_checkpoint=resume)
        return seen

    taken = steps(1, None) + steps(4, True)
    assert sorted(sorted(step) for step in taken) == [[0, 4], [1, 5], [2, 6], [3, 7]]

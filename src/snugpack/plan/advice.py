"""Name the setting that costs most of what sharing prefixes could gain. With nothing to gain, there is no advice."""

from collections.abc import Callable, Sequence

import numpy as np

from snugpack.plan.planner import Costs, Pass, Step
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath
from snugpack.settings.packing import Packing

BUDGET_ADVICE = "Under packing.budget="

_Row = Sequence[TokenPath]
_SMALL_STEP, _AMPLE_STEP = 4, 16  # samples for each process
_MOST_ROWS, _MOST_TOKENS = 2048, 1 << 21  # that are read to find out what another order would share
_LEAST_TOKENS = 16  # for each sample. Less is not worth a notice


def budget_advice(
    step: Step,
    layout: Costs,
    passes: Sequence[Pass],
    computed: int,
    obstacle: str | None,
    whole_samples: bool,
    spread: int = 1,
) -> str | None:
    """For a step's planned ``passes``, which come to ``computed`` tokens once those that run twice are counted.

    The step's budget is that of ``spread`` processes together.
    """
    if not layout.shares or len(passes) < 2 or not (obstacle or whole_samples):
        return None
    paths = [path for one in passes for path in one.paths]
    least = find_prefixes(paths).cost() if obstacle else sum(one.batch.computed for one in passes)
    if computed < 1.25 * least or computed - least < _LEAST_TOKENS * len(step.samples) / step.processes:
        return None
    if whole_samples:
        costs = [layout.cost(sample.paths) for sample in step.samples]
        enough = max(*costs, sum(costs) // step.processes if obstacle else 0)
    else:
        enough = layout.cost(paths)
    if enough <= step.budget:
        return None
    why = f"No prefix is kept from pass to pass, since {obstacle}"
    return (
        f"{BUDGET_ADVICE}{step.budget // spread}, "
        f"a step computes {computed / least:.1f} times the tokens that it has to. "
        f"{why if obstacle else 'A pair that does not fit has one answer computed twice'}. "
        f"If memory allows, set packing.budget={-(-enough // spread)}."
    )


def data_advice(
    read: Callable[[int], _Row], count: int, packing: Packing, *, size: int, processes: int, sequential: bool
) -> list[str]:
    """For ``count`` rows in steps of ``size``, from a bounded part of them. It errs on the side of silence."""
    own, first, tokens = -(-size // processes), list[_Row](), 0
    while len(first) < min(count, _MOST_ROWS) and tokens < _MOST_TOKENS:
        first.append(read(len(first)))
        tokens += sum(map(len, first[-1]))
    if not tokens:
        return []
    grouped = [first[index] for index in find_prefixes([row[0] for row in first]).order]
    if packing.order == "grouped" or sequential:
        present = grouped if packing.order == "grouped" else first
    else:
        drawn = np.random.default_rng(0).choice(count, min(len(first), max(64, 2 * own)), replace=False)
        present = [first[index] if index < len(first) else read(index) for index in drawn.tolist()]

    def costs_most(now: float, better: float) -> bool:
        spared = (1 / now - 1 / better) * tokens / len(first)
        return better >= 1.5 * now and now - 1 < (better - 1) / 2 and spared >= _LEAST_TOKENS

    advice, now = [], _token_ratio(present, own)
    if packing.mode in ("flat", "off"):
        lost = f"packing.mode={packing.mode} shares no prefix, and computes {now:.1f} times the tokens that it has to."
        return [f"{lost} Set packing.mode=auto."] if costs_most(1, now) else []
    if packing.order != "grouped" and costs_most(now, better := _token_ratio(grouped, own)):
        advice.append(
            f"Samples that share a prefix seldom meet in a step, which computes {better / now:.1f} times the tokens. "
            "Set packing.order=grouped, if steps of similar samples suit your task."
        )
        present, now = grouped, better
    if own <= _SMALL_STEP:
        for rows, also in (present, ""), (grouped, " and set packing.order=grouped"):
            if costs_most(now, better := _token_ratio(rows, _AMPLE_STEP)):
                advice.append(
                    f"Prefixes are shared within a step, and a batch size of {size} computes {better / now:.1f} times "
                    f"the tokens that one of {_AMPLE_STEP * processes} would. Raise "
                    f"training.per_device_train_batch_size or training.gradient_accumulation_steps{also}; "
                    "that takes no more memory."
                )
                break
    return advice


def _token_ratio(rows: Sequence[_Row], size: int) -> float:
    """Tokens for each token of the tree, in some whole steps spread over these rows."""
    starts = range(0, max(1, len(rows) - size + 1), size)
    chosen = starts[:: max(1, len(starts) * size // max(256, 2 * size))]
    trees = [find_prefixes([path for row in rows[start : start + size] for path in row]) for start in chosen]
    return max(1, sum(int(tree.lengths.sum()) for tree in trees)) / max(1, sum(tree.cost() for tree in trees))

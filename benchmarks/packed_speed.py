"""TRL's trainers on a CPU, with and without snugpack.packed, on the same steps at one and at four rows a micro-batch.

python -m benchmarks.packed_speed [--steps 1] [--repeats 1] [--all-weights] [--checkpointing] [CASE ...]
python -m benchmarks.packed_speed --memory 4 40
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import torch
import transformers

import snugpack
from benchmarks import harness
from benchmarks.harness import judge
from benchmarks.packed_cases import CASES, Run, grpo_dialogue
from snugpack.plan.prefixes import sort_keys

TARGETS: dict[str, Callable[[float], float]] = {  # from the step's token ratio
    "grpo_dialogue": lambda ratio: 0.8 * ratio,
    "kto_dialogue": lambda ratio: 0.8 * ratio,
    "grpo_math": lambda _: 1.8,
    "dpo_math": lambda _: 1.15,
    "nothing": lambda _: 0.97,
}


@dataclass(frozen=True)
class Arm:
    result: harness.Result
    generating: float  # seconds
    token_ratio: float  # the calls' real tokens, for each token of the steps' trees

    @property
    def update(self) -> float:
        return self.result.seconds - self.generating


class Observer:
    """Notes the rows that reach the model in the timed steps, and how long generation takes in those."""

    def __init__(self, *, packs: bool) -> None:
        self.generating, self._packs = 0.0, packs
        self._trees: defaultdict[Any, list[np.ndarray]] = defaultdict(list)

    @contextmanager
    def __call__(self, trainer: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
                backbone = model.get_decoder()
                stack.enter_context(backbone.register_forward_pre_hook(partial(self._note, trainer), with_kwargs=True))
            if hasattr(trainer, "_generate"):
                trainer._generate = partial(self._time, trainer, trainer._generate)
            if self._packs:
                stack.enter_context(snugpack.packed(trainer))
            yield

    def token_ratio(self) -> float:
        trees = [sort_keys(rows) for rows in self._trees.values()]
        return float(sum(tree.lengths.sum() for tree in trees) / sum(tree.cost() for tree in trees))

    def _note(self, trainer: Any, backbone: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A step has a tree for each model or adapter, and apart from those one for what goes backward."""
        if trainer.state.global_step and not kwargs.get("use_cache") and kwargs.get("attention_mask") is not None:
            adapted = not getattr(backbone.layers[0].mlp.up_proj, "disable_adapters", False)
            rows = zip(kwargs["input_ids"].cpu().numpy(), kwargs["attention_mask"].bool().cpu().numpy(), strict=True)
            tree = trainer.state.global_step, backbone, adapted, torch.is_grad_enabled()
            self._trees[tree] += [ids[mask] for ids, mask in rows]

    def _time(self, trainer: Any, generate: Any, *args: Any) -> Any:
        start = time.perf_counter()
        generated = generate(*args)
        if trainer.state.global_step:
            self.generating += time.perf_counter() - start
        return generated


def measured(case: Any, run: Run, *, packs: bool) -> Arm:
    def work() -> Arm:
        observer = Observer(packs=packs)
        return Arm(harness.timed(partial(case, run), observer), observer.generating, observer.token_ratio())

    return harness.isolated(work)


def check_same_run(ours: Arm, stock: Arm) -> None:
    """GRPO's advantages add up to 0, so its loss is only rounding, and the gradient's norm says more."""
    harness.check_same_losses({"packed": ours.result, "stock": stock.result}, zero=1e-5)
    if not np.allclose(ours.result.norms, stock.result.norms, rtol=1e-3):
        raise SystemExit(f"The gradients' norms differ: {ours.result.norms} and {stock.result.norms}")


def race(name: str, run: Run, repeats: int) -> bool:
    """Arms take turns, and each counts with its median. KTO cannot run on one row, so it gets two."""
    sizes = (2, 4) if name == "kto_dialogue" else (1, 4)
    arms: defaultdict[tuple[int, bool], list[Arm]] = defaultdict(list)
    for _ in range(repeats):
        for rows in sizes:
            for packs in False, True:
                arms[rows, packs].append(measured(CASES[name], replace(run, rows=rows), packs=packs))
            check_same_run(arms[rows, True][-1], arms[rows, False][-1])
    ratio = arms[sizes[0], False][0].token_ratio
    print(f"{name}: token ratio {ratio:.2f}")
    updates = {key: statistics.median(arm.update for arm in own) for key, own in arms.items()}
    wholes = {key: statistics.median(arm.result.seconds for arm in own) for key, own in arms.items()}
    for (rows, packs), own in arms.items():
        times = f"update {updates[rows, packs]:6.1f} s, iteration {wholes[rows, packs]:6.1f} s"
        peak = max(arm.result.peak for arm in own) / 1e6
        print(f"  {'packed' if packs else 'stock'}, {rows} a micro-batch:\t{times}{peak:8,.0f} MB")
    best_update, best_whole = (min(times[rows, False] for rows in sizes) for times in (updates, wholes))
    outcomes = []
    for rows in sizes:
        peer = updates[rows, False] if name == "nothing" else best_update  # there, no micro-batch may be slower
        outcomes.append(judge(f"update at {rows}", peer / updates[rows, True], TARGETS[name](ratio)))
        print(f"  iteration at {rows}: {best_whole / wholes[rows, True]:.2f}", flush=True)
    return all(outcomes)


def show_memory(run: Run, prompts: list[int]) -> None:
    """Generation is left out, since its cache grows with the prompts in both arms. Each answer is 32 random tokens.

    The stock arm's peak is that of its longest micro-batch, so two answers to each prompt are enough there.
    """
    for count in prompts:
        for packs in False, True:
            arm = measured(_without_generation, replace(run, prompts=count, answers=8 if packs else 2), packs=packs)
            print(f"{count} prompts, {'packed' if packs else 'stock'}:\t{arm.result.peak / 1e6:8,.0f} MB", flush=True)


def _without_generation(run: Run) -> Any:
    def random_answers(prompts: list[str], trainer: Any) -> dict[str, Any]:
        size = 32 if trainer.state.global_step else 2
        answers = np.random.default_rng(0).integers(1, harness.VOCABULARY, (len(prompts), size)).tolist()
        return {"prompt_ids": trainer.processing_class(prompts).input_ids, "completion_ids": answers, "logprobs": None}

    trainer = grpo_dialogue(run)
    trainer.rollout_func = random_answers
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=1, help="timed, after a short one to warm up")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--all-weights", action="store_true", help="train without LoRA")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--memory", type=int, nargs="+", metavar="PROMPTS", help="show GRPO's peak at these steps")
    options = parser.parse_args()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    run = Run(rows=1, steps=options.steps, lora=not options.all_weights, checkpointing=options.checkpointing)
    if options.memory:
        show_memory(run, options.memory)
    else:
        outcomes = [race(name, run, options.repeats) for name in options.cases]
        sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

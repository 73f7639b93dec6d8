"""Fine-tuning the whole SmolLM2-135M on a CPU, in float32: snugpack.trl.SFTTrainer against TRL's, on steps of 32.

python -m benchmarks.sft_speed [CASE ...] [--arms ARM ...] [--repeats 3] [--minutes M] [--layers N] [--search]

The arms take turns, each run in a process of its own. A cut run still gives the figures that it has.

snugpack           8 samples a micro-batch, without checkpointing
fastest            TRL's fastest setting, as --search finds it with fewer --layers
onednn             snugpack with the matrix library that it would choose. All other arms have PyTorch's usual one
defaults           TRL's defaults: 8 samples a micro-batch, with checkpointing
snugpack-defaults  the same flags
padded             TRL at 8 without checkpointing, for its memory: once, and on the widest micro-batch alone
"""

import argparse
import math
import signal
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np
import transformers

from benchmarks import harness
from benchmarks.harness import Result, Row, judge
from benchmarks.sft_arms import STEP, Setting, measure, search, widest_micro_batch

SETTINGS = {
    "snugpack": Setting(checkpointing=False, packed=True),
    "onednn": Setting(checkpointing=False, packed=True, onednn=True),
    "defaults": Setting(),
    "snugpack-defaults": Setting(packed=True),
    "padded": Setting(checkpointing=False),
}
ARMS = ("snugpack", "fastest", "onednn", "snugpack-defaults", "defaults", "padded")
PAIRS = {"fastest": "snugpack", "defaults": "snugpack-defaults"}


@dataclass(frozen=True)
class Case:
    file: str
    fastest: Setting
    steps: int = 1
    grouped: bool = False
    shares: bool = False  # whether the target follows the token ratio
    against_defaults: float = 1
    arms: tuple[str, ...] = ARMS[:3]


ALONE = Setting(1, checkpointing=False)
CASES = {
    "dialogue": Case("dialogue-state.jsonl", ALONE, shares=True, against_defaults=3.5, arms=ARMS),
    "grouped": Case("dialogue-state.jsonl", ALONE, grouped=True, shares=True, against_defaults=3.5),
    "replies": Case("replies.jsonl", Setting(16, checkpointing=False, padding_free=True), steps=2),
    "math": Case("math.jsonl", ALONE),
}


@dataclass
class Race:
    name: str
    layers: int
    runs: dict[str, list[Result]] = field(default_factory=dict)
    lasted: dict[str, float] = field(default_factory=dict)  # each arm's last run, loading included

    def __post_init__(self) -> None:
        case = self.case = CASES[self.name]
        store, size = harness.tokenised(case.file), harness.vocabulary(self.layers)
        drawn = harness.draw_steps(store, STEP, len(store) // STEP, grouped=case.grouped)
        epoch: list[list[Row]] = [[harness.folded(store.paths(index)[0], size) for index in step] for step in drawn]
        self.steps = epoch[: case.steps]
        self.ratio = harness.token_ratio(self.steps)
        self.tokens = sum(len(row["input_ids"]) for step in self.steps for row in step)
        self.title = (
            f"{self.name}: {case.steps} x {STEP} samples, {self.tokens:,} tokens, "
            f"token ratio {self.ratio:.2f} (a whole epoch's is {harness.token_ratio(epoch):.2f})"
        )

    def setting(self, arm: str) -> Setting:
        return SETTINGS.get(arm, self.case.fastest)

    def run(self, arm: str) -> None:
        started, setting = time.perf_counter(), self.setting(arm)
        steps = widest_micro_batch(self.steps, setting.micro_batch) if arm == "padded" else self.steps
        result = measure(setting, steps, self.layers)
        self.runs.setdefault(arm, []).append(result)
        self.lasted[arm] = time.perf_counter() - started
        print(
            f"{self.name:9}{arm:18}{result.seconds:7.1f} s{result.peak / 1e6:8,.0f} MB  loss {result.losses[-1]:.6f}  "
            f"gradient norm {result.norms[-1]:.5f}  ({self.lasted[arm]:.0f} s in all)",
            flush=True,
        )

    def report(self) -> bool:
        """Whether the targets are met, as far as their arms have run."""
        print(self.title)
        whole = {arm: runs for arm, runs in self.runs.items() if arm != "padded"}
        for arm, runs in whole.items():
            times = [run.seconds for run in runs]
            print(
                f"  {self.setting(arm)!s:54}{median(times):7.1f} s "
                f"({min(times):.1f} to {max(times):.1f}, n={len(runs)})"
                f"{self.tokens / median(times):7,.0f} real tokens/s{self._peak(arm) / 1e6:8,.0f} MB"
            )
        outcomes = [self._same([run for runs in whole.values() for run in runs])] if len(whole) > 1 else []
        targets = {"fastest": 1.2 * self.ratio if self.case.shares else 1, "defaults": self.case.against_defaults}
        for peer, ours in PAIRS.items():
            if {peer, ours} <= whole.keys():
                gain = median(run.seconds for run in whole[peer]) / median(run.seconds for run in whole[ours])
                turns = [theirs.seconds / own.seconds for theirs, own in zip(whole[peer], whole[ours], strict=False)]
                name = f"against TRL's {peer} (turns {min(turns):.2f} to {max(turns):.2f})"
                outcomes.append(judge(name, gain, targets[peer]))
                if peer == "fastest":
                    samples = [[[row] for row in step] for step in self.steps]
                    outcomes.append(harness.check_prediction(partial(harness.smol_shape, self.layers), samples, gain))
        if {"onednn", "snugpack"} <= whole.keys():
            without, own = (median(run.seconds for run in whole[arm]) for arm in ("snugpack", "onednn"))
            print(f"  oneDNN, on this CPU: {without / own:.2f} on top")
        if {"padded", "snugpack"} <= self.runs.keys():
            name = f"memory against padded micro-batches of 8 ({self._peak('padded') / 1e6:,.0f} MB or more)"
            outcomes.append(judge(name, self._peak("snugpack") / self._peak("padded"), 1, at_most=True))
        return all(outcomes)

    def _peak(self, arm: str) -> int:
        return max(run.peak for run in self.runs[arm])

    def _same(self, runs: list[Result]) -> bool:
        losses, norms = np.array([run.losses for run in runs]), np.array([run.norms for run in runs])
        loss, norm = (np.abs(values / values[0] - 1).max() for values in (losses, norms))
        same = bool(loss <= 1e-4 and norm <= 1e-3)
        print(
            f"  losses within {loss:.0e}, gradient norms within {norm:.0e}: {'the same run' if same else 'DIFFERENT'}"
        )
        return same


def turns(races: list[Race], arms: list[str] | None, repeats: int) -> list[tuple[Race, list[str]]]:
    """Groups of arms that run one after the other. The slow defaults repeat last, so a short run has all the rest."""
    first, last = [], []
    for repeat in range(repeats):
        for race in races:
            for group in ARMS[:3], ARMS[3:5], ARMS[5:] * (not repeat):
                if chosen := [arm for arm in group if arm in (arms or race.case.arms)]:
                    (last if repeat and "defaults" in group else first).append((race, chosen))
    return first + last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="default: all for dialogue, else the first three")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=math.inf, help="leave out repeats that would end after this")
    parser.add_argument("--layers", type=int, default=harness.LAYERS, help="fewer, with the vocabulary cut alike")
    parser.add_argument("--search", action="store_true", help="only find TRL's fastest setting")
    options, started = parser.parse_args(), time.perf_counter()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    races = [Race(name, options.layers) for name in options.cases]
    if options.search:
        for race in races:
            print(race.title, flush=True)
            print(f"  The fastest is {search(race.steps, race.layers)}. This script times {race.case.fastest}.")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for race, arms in turns(races, options.arms, options.repeats):
            needed = sum(race.lasted.get(arm, 0) for arm in arms)
            if needed and time.perf_counter() - started + needed > 60 * options.minutes:
                print(f"{race.name:9}no time to repeat {' and '.join(arms)}", flush=True)
                continue
            for arm in arms:
                race.run(arm)
    finally:
        print(f"\n{options.layers} of {harness.LAYERS} layers; medians, with the least and the most")
        outcomes = [race.report() for race in races]
        sys.stdout.flush()
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

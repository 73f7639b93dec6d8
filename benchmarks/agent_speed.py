"""Agent episodes behind a 3,000-token system prompt on a CPU: speed against TRL, peak memory, and DPO by length.

Every snugpack run has the default budget.

python -m benchmarks.agent_speed [--layers 2] [--scale 1] [sft] [dpo] [memory]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

import snugpack
from benchmarks import dpo_speed, harness
from benchmarks.agent_data import Corpus
from benchmarks.harness import Result, Row, judge

STEP = 16
PEER_SETTINGS = [(1, False), (1, True), (2, False), (2, True)]  # TRL's micro-batch and padding_free
PAIRS = [(8, 200, 100), (2, 100, 1900), (2, 100, 4900), (2, 3000, 2000)]  # in a step; tokens of prompt and of answer


def warmed(step: list[Row]) -> list[Row]:
    """A step of short rows comes first. It is not timed, and it makes the optimiser's state."""
    return [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * len(step) + step


def ours(step: list[Row], layers: int, **settings: Any) -> tuple[Result, int]:
    """Also the tokens that went through the model in the timed step."""
    sizes = []

    @contextmanager
    def counting(trainer: Any) -> Iterator[None]:
        def count(module: Any, args: Any) -> None:
            sizes.append(args[0].numel() * trainer.state.global_step)

        with trainer.model.get_input_embeddings().register_forward_pre_hook(count):
            yield

    def make() -> Any:
        args = harness.arguments(len(step), len(step), **settings)
        return snugpack.Trainer(harness.smol_shape(layers), args, train_dataset=warmed(step))

    return harness.timed(make, counting), sum(sizes)


def peer(step: list[Row], layers: int, micro_batch: int, padding_free: bool) -> Result:
    def make() -> Any:
        options = {
            "max_length": None,
            "gradient_checkpointing": False,
            "dataset_kwargs": {"skip_prepare_dataset": True},
        }
        args = harness.arguments(len(step), micro_batch, trl.SFTConfig, padding_free=padding_free, **options)
        rows = datasets.Dataset.from_list(warmed(step))
        model = harness.smol_shape(layers)
        return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=harness.smol_tokenizer())

    return harness.timed(make)


def sft(corpus: Corpus, layers: int) -> list[bool]:
    trial = corpus.rows(2, by_turn=False)
    seconds = {own: harness.isolated(partial(peer, trial, layers, *own)).seconds for own in PEER_SETTINGS}
    for (micro_batch, padding_free), taken in seconds.items():
        print(f"TRL on two episodes, {micro_batch} a micro-batch, padding_free={padding_free}: {taken:.1f} s")
    fastest, outcomes = min(seconds, key=seconds.__getitem__), []
    for name, by_turn in ("whole episodes", False), ("a row for each turn", True):
        step = corpus.rows(STEP, by_turn=by_turn)
        tokens, ratio = sum(len(row["input_ids"]) for row in step), harness.token_ratio([step])
        print(f"{name}: a step of {len(step)} rows, {tokens:,} tokens, token ratio {ratio:.2f}", flush=True)
        own, computed = harness.isolated(partial(ours, step, layers))
        results = {"snugpack": own, "TRL": harness.isolated(partial(peer, step, layers, *fastest))}
        for arm, result in results.items():
            print(f"  {arm:10}{tokens / result.seconds:8,.0f} real tokens/s{result.peak / 1e6:8,.0f} MB", flush=True)
        harness.check_same_losses(results)
        outcomes.append(judge("computed tokens against the tree", computed * ratio / tokens, 1.1, at_most=True))
        gain = results["TRL"].seconds / own.seconds
        outcomes.append(judge("speed against TRL's fastest", gain, 0.8 * ratio))
        outcomes.append(harness.check_prediction(partial(harness.smol_shape, layers), [[[row] for row in step]], gain))
    return outcomes


def dpo(corpus: Corpus, layers: int) -> list[bool]:
    outcomes = []
    for count, prompt, answer in PAIRS:
        pairs = corpus.pairs(count, prompt, answer)
        print(f"DPO: {count} pairs of {prompt:,} + {answer:,} tokens, the reference's scores included", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            dpo_speed.write_pairs(Path(folder), pairs)
            arms = {"snugpack": partial(dpo_speed.ours, Path(folder), layers, None, count)}
            for n in (1, 2, 8) if count >= 8 else (1,):
                arms[f"TRL, {n} a micro-batch"] = partial(dpo_speed.peer, pairs, layers, n, count)
            results = {name: harness.isolated(partial(dpo_speed.whole_run, make)) for name, make in arms.items()}
        for name, result in results.items():
            print(f"  {name:24}{result.seconds:6.1f} s{result.peak / 1e6:8,.0f} MB")
        harness.check_same_losses(results)
        own = results.pop("snugpack").seconds
        outcomes.append(judge("speed against TRL's fastest", min(r.seconds for r in results.values()) / own, 1))
    return outcomes


def memory(corpus: Corpus, layers: int) -> list[bool]:
    """Both steps hold the longest sample, so that they have one budget."""
    longest, *others = sorted(corpus.rows(40, by_turn=False), key=lambda row: -len(row["input_ids"]))
    steps = {"the longest sample alone": [longest], "4 samples": [longest, *others[:3]], "40": [longest, *others]}
    peaks = [harness.isolated(partial(ours, step, layers))[0].peak for step in steps.values()]
    print("Peak memory: " + "; ".join(f"{name}, {peak / 1e6:,.0f} MB" for name, peak in zip(steps, peaks, strict=True)))
    return [
        judge("against the longest sample alone", max(peaks[1:]) / peaks[0], 1.3, at_most=True),
        judge("ten times the samples", peaks[2] / peaks[1], 1.05, at_most=True),
    ]


def main() -> None:
    parts = {"sft": sft, "dpo": dpo, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="of all lengths; the targets are for 1")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    corpus, outcomes = Corpus(options.layers, options.scale), []
    for name in options.parts:
        if name == "memory" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # with it, the peak is the tensors'
            words = ["-m", "benchmarks.agent_speed", name, f"--layers={options.layers}", f"--scale={options.scale}"]
            own = subprocess.run([sys.executable, *words], env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
            outcomes.append(not own.returncode)
        else:
            outcomes += parts[name](corpus, options.layers)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

"""One long sample on several CPU processes of one thread each, and agent episodes under FSDP2.

activations  what a process saves for backward on a sample of 16,384 tokens, on 1, 2 and 4 processes
time         a step of that sample, on 1 and on 2 processes
fsdp         the tokens that go through the model in a step of 16 episodes, over those of the step's tree

python -m benchmarks.sequence_parallel [--layers 2] [--tokens 16384] [PART ...]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object

import snugpack
from benchmarks import harness
from benchmarks.agent_data import Corpus
from benchmarks.harness import judge
from benchmarks.processes import allow_sharding_on_a_cpu, launch
from snugpack.commands.bench.timing import as_on_a_card
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import TokenPath
from snugpack.runner import Runner, TokenPlanner

PARTS, EPISODES, TURNS = ("activations", "time", "fsdp"), 16, 3


def long_step(options: argparse.Namespace, size: int) -> tuple[Runner, list[Any]]:
    """The last quarter of the sample is supervised."""
    model = harness.smol_shape(options.layers).train()
    tokens = np.random.default_rng(0).integers(3, harness.vocabulary(options.layers), options.tokens).tolist()
    labels = [-100] * (3 * len(tokens) // 4) + tokens[3 * len(tokens) // 4 :]
    planner = TokenPlanner(CrossEntropy(), snugpack.Packing(sequence_parallel=size))
    runner = Runner(model, planner, Accelerator(cpu=True))
    runner.backward(planner.parse([{"input_ids": tokens[:64], "labels": tokens[:64]}]))  # which probes the model
    model.zero_grad()
    return runner, planner.parse([{"input_ids": tokens, "labels": labels}])


def activations(options: argparse.Namespace, size: int) -> float:
    """Return the bytes of the busiest process's saved tensors, apart from the weights."""
    runner, samples = long_step(options, size)
    saved = {weight.untyped_storage().data_ptr(): 0 for weight in runner.model.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        runner.backward(samples)
    return max(gather_object([sum(saved.values())]))


def seconds(options: argparse.Namespace, size: int) -> float:
    runner, samples = long_step(options, size)
    started = time.perf_counter()
    runner.backward(samples)
    return max(gather_object([time.perf_counter() - started]))


def fsdp(options: argparse.Namespace, size: int) -> dict[str, float]:
    """Tokens are counted where they enter the model, so fillers and padding count too."""
    allow_sharding_on_a_cpu()
    rows, model = Corpus(options.layers, 1).rows(EPISODES, by_turn=False), harness.smol_shape(options.layers)
    args = harness.arguments(EPISODES // 2, EPISODES // 2, fsdp=True, fsdp_config={"version": 2})
    trainer = snugpack.Trainer(model, args, train_dataset=rows, packing=snugpack.Packing(sequence_parallel=size))
    counts: list[int] = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: counts.append(ids[0].numel() * out.requires_grad)
    )
    trainer.train()
    tree = find_prefixes([TokenPath.causal(row["input_ids"], row["labels"]) for row in rows])
    return {"computed": sum(gather_object([sum(counts)])), "tree": tree.cost(), "prompt": int(tree.shared[1:].min())}


def measured(part: str, processes: int, size: int, options: argparse.Namespace) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        words = part, f"--layers={options.layers}", f"--tokens={options.tokens}", "--worker", str(size), str(result)
        launch("-m", "benchmarks.sequence_parallel", *words, processes=processes, seconds=None)
        return json.loads(result.read_text())


def race(part: str, options: argparse.Namespace) -> list[bool]:
    if part == "activations":
        alone, *shared = (measured(part, size, size, options) for size in (1, 2, 4))
        print(f"activations, in MB, on 1, 2 and 4 processes: {[round(one / 1e6) for one in (alone, *shared)]}")
        pairs = zip((2, 4), shared, strict=True)
        return [judge(f"on {size}, times {size}", size * own / alone, 1.25, at_most=True) for size, own in pairs]
    if part == "time":
        turns = [[round(measured(part, size, size, options), 2) for size in (1, 2)] for _ in range(TURNS)]
        print(f"seconds on 1 and on 2 processes, in each turn: {turns}")
        alone, shared = np.median(turns, axis=0)
        return [judge("two processes' time over one's", shared / alone, 0.65, at_most=True)]
    harness.data_file("bfcl.jsonl")  # which skips without the data
    apart, shared = (measured(part, 2, size, options) for size in (1, 2))
    print(f"fsdp on two processes: each by itself {apart}; with sequence_parallel=2 {shared}")
    return [
        judge("each by itself, over the step's tree", apart["computed"] / apart["tree"], 1.1, at_most=True),
        judge(
            "the same with a prompt for each", apart["computed"] / (apart["tree"] + apart["prompt"]), 1.1, at_most=True
        ),
        judge("together, over the step's tree", shared["computed"] / shared["tree"], 1.1, at_most=True),
    ]


def work(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    (part,), (size, file) = options.parts, options.worker
    with as_on_a_card():
        result = {"activations": activations, "time": seconds, "fsdp": fsdp}[part](options, int(size))
    if os.environ["RANK"] == "0":
        Path(file).write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    os.environ["OMP_NUM_THREADS"] = "1"
    outcomes = [met for part in options.parts for met in race(part, options)]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

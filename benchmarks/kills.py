"""End runs of every task at seeded random moments, resume them, and compare with the unbroken run.

    python -m benchmarks.kills [--trials 2] [--processes 1] [--seed 0] [RUN ...]

Every other trial strikes at a random time, and the rest at a random operation on the output folder, which is mostly
in the middle of saving. A full disk is a limit on the size of files, set at that moment. It needs ``fork``.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils import logging

from snugpack.cli import app
from tests.tasks.every_task import RUNS, prepare, words

ENDS = ("SIGKILL", "SIGTERM", "SIGHUP", "full disk")
_OPERATIONS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
_STATUSES: Counter[tuple[str, int]] = Counter()
_FORK: Any = multiprocessing.get_context("fork") if hasattr(os, "fork") else None


@dataclass(frozen=True)
class Strike:
    end: str
    seconds: float | None = None
    operation: int | None = None
    room: int = 0  # bytes that a file may still reach

    def __call__(self) -> None:
        if self.end == "full disk":
            import resource  # Windows lacks it

            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, self.room))
        else:
            os.kill(os.getpid(), signal.Signals[self.end])


def work(run: list[str], out: str, strike: Strike | None, operations: Any, output: int, place: dict[str, str]) -> None:
    os.environ.update(place)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    for stream in 1, 2:
        os.dup2(output, stream)

    def count(event: str, details: tuple) -> None:
        if event in _OPERATIONS and out in str(details[0]) and place.get("RANK", "0") == "0":
            operations.value += 1
            if strike and operations.value == strike.operation:
                strike()

    sys.addaudithook(count)
    if strike and strike.seconds is not None:
        timer = threading.Timer(strike.seconds, strike)
        timer.daemon = True
        timer.start()
    app([*run, f"training.output_dir={out}"])


def launch(run: list[str], out: str, processes: int, strike: Strike | None = None) -> tuple[list[int], str, int]:
    """Each process's exit status, all that they printed, and the first one's operations on the folder."""
    places: list[dict[str, str]] = [{}]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
    operations, (reading, writing) = _FORK.RawValue("i", 0), os.pipe()
    workers = [_FORK.Process(target=work, args=(run, out, strike, operations, writing, place)) for place in places]
    for worker in workers:
        worker.start()
    os.close(writing)
    wait([worker.sentinel for worker in workers], timeout=120)
    for worker in workers:  # as a launcher does, end those that outlive another
        worker.join(5)
        worker.kill()
        worker.join()
    with open(reading, errors="replace") as printed:
        return [worker.exitcode or 0 for worker in workers], printed.read(), operations.value


def outcome(folder: Path) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """The logged losses, and every saved tensor."""
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    losses = [
        (entry["step"], name, entry[name]) for entry in history for name in ("loss", "eval_loss") if name in entry
    ]
    files = [*folder.glob("*.safetensors"), *folder.glob("merged/*.safetensors")]
    tensors = {f"{file.name} {name}": tensor for file in files for name, tensor in load_file(file).items()}
    return [*losses, json.loads((folder / "results.json").read_text())["train_loss"]], tensors


def fault(run: list[str], out: str, processes: int, strike: Strike, whole: Path) -> str | None:
    statuses, printed, _ = launch(run, out, processes, strike)
    _STATUSES[strike.end, statuses[0]] += 1
    # A process that is killed outright takes the others with it, in whatever way.
    if "Traceback" in printed and (processes == 1 or min(statuses) >= 0):
        return f"a traceback:\n{printed}"
    if statuses[0] == 0 and not Path(out, "results.json").exists():
        return "status 0 without a result"
    if statuses[0] == 1 and strike.end == "full disk" and "cannot be written" not in printed:
        return f"no word of the disk:\n{printed}"
    statuses, printed, _ = launch([*run, "training.resume_from_checkpoint=true"], out, processes)
    if any(statuses):
        return f"it does not resume:\n{printed}"
    (losses, tensors), (expected, weights) = outcome(Path(out)), outcome(whole)
    if losses != expected:
        return f"other losses: {losses} for {expected}"
    same = tensors.keys() == weights.keys() and all(tensors[name].equal(weights[name]) for name in weights)
    return None if same else "other weights"


def main() -> None:
    if _FORK is None:
        sys.exit("This benchmark needs fork, which this system lacks.")
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--trials", type=int, default=2, help="for each run and each way to end it")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    for name in "sft", "dpo", "mlm", "classify", "gist", "diffusion":  # so that no trial pays for imports
        import_module(f"snugpack.tasks.{name}")
    import_module("snugpack.commands.train")
    tally: Counter[bool] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(prepare(Path(scratch)))
        os.environ["SNUGPACK_CACHE"] = "cache"
        gc.freeze()
        for name in options.runs:
            run, rng = words(name, "unused"), random.Random(f"{options.seed} {name}")
            launch(run, f"{name}-warm", options.processes)  # fills the cache, so that the next is timed as a trial runs
            began = time.perf_counter()
            statuses, printed, operations = launch(run, whole := f"{name}-whole", options.processes)
            assert not any(statuses), printed
            seconds = time.perf_counter() - began
            for number, end in enumerate(sorted(ENDS * options.trials)):
                when = {"seconds": rng.uniform(0, seconds)} if number % 2 else {"operation": rng.randint(1, operations)}
                strike = Strike(end, room=int(10 ** rng.uniform(2, 5.5)), **when)
                found = fault(run, f"{name}-trial-{number}", options.processes, strike, Path(whole))
                tally[found is None] += 1
                if found:
                    print(f"{name}, {strike}: {found}", flush=True)
            print(f"{name}: {tally[True]} of {tally.total()} trials so far end as the unbroken run does", flush=True)
    for (end, status), count in sorted(_STATUSES.items()):
        print(f"{end}: {count} ended with status {status}{', having finished' * (status == 0)}")
    sys.exit(1 if tally[False] else 0)


if __name__ == "__main__":
    main()

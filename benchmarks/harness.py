"""What the text benchmarks share: real rows, a model of SmolLM2's shape, and arms that are timed alike."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from snugpack.commands.bench import process, timing
from snugpack.commands.bench.resident import peak_resident as peak_resident
from snugpack.commands.bench.timing import Result as Result
from snugpack.commands.bench.timing import timed as timed
from snugpack.data.causal_reading import CausalReading
from snugpack.data.store import Store
from snugpack.data.tokens import ExampleTokenizer
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.dpo import Dpo
from snugpack.plan.order import grouped_steps
from snugpack.plan.prefixes import sort_keys
from snugpack.plan.sample import Sample, TokenPath
from snugpack.report.gain import predicted_gain
from snugpack.runner import TokenPlanner
from snugpack.runner.prices import prices_of
from snugpack.settings.data import Data
from snugpack.settings.packing import Packing

MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYERS, VOCABULARY = 30, 49152
Row = dict[str, list[int]]
T = TypeVar("T")


def data_file(name: str) -> Path:
    if not os.environ.get("SNUGPACK_DATA"):
        print("Skipped: SNUGPACK_DATA does not name the folder of real data.")
        sys.exit(0)
    return Path(os.environ["SNUGPACK_DATA"], name)


def snugpack(result: Path, *words: Any) -> dict[str, Any]:
    """What a command prints with ``--json``. It runs only if ``result`` does not hold that yet."""
    if not result.exists():
        command = [sys.executable, "-m", "snugpack", *map(str, words), "--json"]
        with result.with_suffix(".log").open("a") as log:
            done = subprocess.run(command, check=False, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            sys.exit(Path(log.name).read_text()[-2000:])
        result.write_bytes(done.stdout)
    return json.loads(result.read_text())


@cache
def smol_tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def tokenised(name: str, tokenizer: Any = None, *, pairs: bool = False) -> Store:
    data = Data(train=str(data_file(name)))
    tokenizer = tokenizer or smol_tokenizer()
    return CausalReading(data, ExampleTokenizer(tokenizer, len(tokenizer)), pairs=pairs).store()


def draw_steps(rows: Store, size: int, count: int, *, grouped: bool = False) -> list[list[int]]:
    """Steps from the whole file."""
    if grouped:
        prefixes = sort_keys([rows.paths(index)[0].tokens for index in range(len(rows))])
        return grouped_steps(prefixes, size, seed=0, epoch=0)[:count]
    return np.random.default_rng(0).permutation(len(rows))[: size * count].reshape(count, size).tolist()


def token_ratio(steps: Sequence[Sequence[Row]]) -> float:
    return timing.token_ratio([[TokenPath.causal(row["input_ids"]) for row in step] for step in steps])


def vocabulary(layers: int) -> int:
    """Cut in proportion with the layers, so that the head keeps its share of the work."""
    return VOCABULARY * layers // LAYERS


def folded(path: TokenPath, size: int) -> Row:
    """A row within a smaller vocabulary. Token 0 stays the end token."""
    tokens, labels = path.tokens, path.labels
    return {"input_ids": (tokens % size).tolist(), "labels": np.where(labels < 0, -100, labels % size).tolist()}


def smol_shape(layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary(layers),
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def arguments(step: int, micro_batch: int, kind: Any = transformers.TrainingArguments, **changes: Any) -> Any:
    """Rows are taken in order, so that every arm makes the same steps."""
    settings = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": step // micro_batch,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 5e-5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": True,
        "bf16": False,
    }
    return kind(output_dir=str(Path(tempfile.gettempdir(), "snugpack-benchmark")), **{**settings, **changes})


def isolated(work: Callable[[], T]) -> T:
    """A fork, where the system has one, saves loading the libraries again. Elsewhere ``work`` has to pickle."""
    return process.isolated(work, "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn")


def check_same_losses(results: dict[str, Result], tolerance: float = 1e-4, zero: float = 0) -> None:
    first, *others = results.items()
    for name, result in others:
        if not np.allclose(result.losses, first[1].losses, rtol=tolerance, atol=zero):
            raise SystemExit(f"{name} and {first[0]} made different runs: {result.losses} and {first[1].losses}")


def judge(name: str, value: float, target: float, *, at_most: bool = False) -> bool:
    met = value <= target if at_most else value >= target
    print(
        f"  {name}: {value:.2f} (target: at {'most' if at_most else 'least'} {target:.2f}) {'met' if met else 'MISSED'}"
    )
    return met


def check_prediction(model: Callable[[], Any], steps: Sequence[Sequence[Sequence[Row]]], measured: float) -> bool:
    """Judge what ``snugpack plan`` predicts for these steps. A sample is one row, or for DPO two."""
    with torch.device("meta"):
        prices = prices_of(model())
    samples = [
        [Sample(tuple(TokenPath.causal(row["input_ids"], row["labels"]) for row in rows)) for rows in step]
        for step in steps
    ]
    loss = Dpo() if len(steps[0][0]) == 2 else CrossEntropy()
    predicted = predicted_gain(samples, TokenPlanner(loss, Packing()), prices)
    return judge(f"plan predicts {predicted:.2f}, and is off by", abs(predicted / measured - 1), 0.2, at_most=True)

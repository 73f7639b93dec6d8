"""The trainers and the steps of ``sft_speed``, and the search for TRL's fastest setting."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import torch
import transformers
import trl

import snugpack.trl
from benchmarks import harness
from benchmarks.harness import Result, Row
from snugpack.commands.bench.timing import give_steps

STEP = 32
_WARM_UP = 32  # tokens


@dataclass(frozen=True)
class Setting:
    """What differs from TRL's defaults, beyond float32. Its only other ``loss_type``, dft, is another loss."""

    micro_batch: int = 8
    checkpointing: bool = True
    padding_free: bool = False
    packed: bool = False
    onednn: bool = False  # whether snugpack may choose another matrix library than TRL has

    def __str__(self) -> str:
        changes = ", padding-free" * self.padding_free + ", no checkpointing" * (not self.checkpointing)
        changes += ", oneDNN" if self.onednn else ""
        return f"{'snugpack' if self.packed else 'TRL'}, micro-batch {self.micro_batch}{changes}"


def model(layers: int) -> Any:
    """With fewer layers the vocabulary is cut in proportion, so that the head keeps its share of the work."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded = load(harness.MODEL, dtype=torch.float32, num_hidden_layers=layers)
    if layers < harness.LAYERS:
        loaded.resize_token_embeddings(harness.vocabulary(layers))
    return loaded


def trainer(setting: Setting, steps: list[list[Row]], layers: int) -> Any:
    options: dict[str, Any] = {"dataset_kwargs": {"skip_prepare_dataset": True}, "learning_rate": 2e-5}
    options |= {} if setting.checkpointing else {"gradient_checkpointing": False}
    options |= {"padding_free": True, "max_length": None} if setting.padding_free else {}
    made = (snugpack.trl.SFTTrainer if setting.packed else trl.SFTTrainer)(
        model(layers),
        harness.arguments(STEP, setting.micro_batch, trl.SFTConfig, **options),
        train_dataset=datasets.Dataset.from_list([row for step in steps for row in step]),
        processing_class=harness.smol_tokenizer(),
    )
    give_steps(made, list(map(len, steps)))
    return made


def measure(setting: Setting, steps: list[list[Row]], layers: int) -> Result:
    """One short row warms up. It makes the optimiser's state, and snugpack does its start-up trials before it."""
    warm_up = [_short(steps[0][0], _WARM_UP)]
    return harness.isolated(
        partial(harness.timed, partial(trainer, setting, [warm_up, *steps], layers), onednn=setting.onednn)
    )


def widest_micro_batch(steps: list[list[Row]], size: int) -> list[list[Row]]:
    """A step that needs no more memory than these: their widest micro-batch, after one that only makes gradients."""
    batches = [step[start : start + size] for step in steps for start in range(0, len(step), size)]
    widest = max(batches, key=lambda batch: max(len(row["input_ids"]) for row in batch))
    return [[*(_short(row, 4) for row in widest), *widest]]


def search(steps: list[list[Row]], layers: int) -> Setting:
    """Double the micro-batch, padded and padding-free, until it is clearly slower than a smaller one."""
    results: dict[Setting, Result] = {}
    for padding_free in False, True:
        least = float("inf")
        for size in (1, 2, 4, 8, 16, 32)[padding_free:]:  # a single row has no padding to leave out
            setting = Setting(size, checkpointing=False, padding_free=padding_free)
            results[setting] = measure(setting, steps, layers)
            seconds = results[setting].seconds
            print(f"  {setting!s:56}{seconds:7.2f} s", flush=True)
            if seconds > 1.1 * (least := min(least, seconds)):
                break
    harness.check_same_losses({str(setting): result for setting, result in results.items()})
    return min(results, key=lambda setting: results[setting].seconds)


def _short(row: Row, length: int) -> Row:
    return {"input_ids": row["input_ids"][:length], "labels": row["input_ids"][:length]}

"""Masked-LM training of DistilBERT on replies.jsonl, 32 samples a step, against the padded ``transformers.Trainer``.

Target: at least 2x. Both get the same steps from the same collator, which pads only to a batch's longest sample, and
both use SDPA, fused AdamW and one matrix library. Times are of whole steps, optimiser included, after the first.

Sorting the same samples by length is shown too. It is the most that padding can do, and changes the steps.

    SNUGPACK_DATA=... python benchmarks/mlm_speed.py [STEPS]
"""

import json
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import snugpack
from snugpack.commands.bench.timing import as_on_a_card

MODEL = "distilbert/distilbert-base-uncased"


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def measure(kind, tokenizer, rows, steps):
    clock = Clock()
    with TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=32,
            max_steps=steps + 1,
            optim="adamw_torch_fused",
            bf16=torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            train_sampling_strategy="sequential",  # the rows come shuffled
        )
        model = AutoModelForMaskedLM.from_pretrained(MODEL, attn_implementation="sdpa")
        trainer = kind(model, args, DataCollatorForLanguageModeling(tokenizer, seed=1), rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        with as_on_a_card():
            loss = trainer.train().training_loss
    return (clock.times[-1] - clock.times[0]) / steps, loss


def main():
    if "SNUGPACK_DATA" not in os.environ:
        print("Skipped: set SNUGPACK_DATA to the folder that holds replies.jsonl.")
        return
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 8
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lines = Path(os.environ["SNUGPACK_DATA"], "replies.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [{"input_ids": tokenizer(row["prompt"], row["completion"]).input_ids} for row in map(json.loads, lines)]
    rows = random.Random(0).sample(rows, min(len(rows), 32 * (steps + 1)))
    by_length = rows[:32] + sorted(rows[32:], key=lambda row: len(row["input_ids"]))
    results = {
        "padded `Trainer`": measure(transformers.Trainer, tokenizer, rows, steps),
        "padded `Trainer`, sorted by length (other steps)": measure(transformers.Trainer, tokenizer, by_length, steps),
        "`snugpack.Trainer`": measure(snugpack.Trainer, tokenizer, rows, steps),
    }
    (padded, _), _, (ours, _) = results.values()
    print("| Trainer | Seconds a step | Speed | Mean loss |\n|---|---|---|---|")
    for name, (seconds, loss) in results.items():
        print(f"| {name} | {seconds:.2f} | {padded / seconds:.2f}x | {loss:.3f} |")
    if padded / ours < 2:
        sys.exit(f"Missed the target: {padded / ours:.2f}x.")


if __name__ == "__main__":
    main()

"""Train one small model twice from the same start: with the stock trainer on padded batches, and with ours."""

import json
import time
from pathlib import Path
from typing import Any

import transformers
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer

from snugpack.data.examples import Plain
from snugpack.data.padding import pad_rows
from snugpack.data.tokens import ExampleTokenizer
from snugpack.demo.floor_plans import floor_plans
from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.report.progress import TrainingProgress
from snugpack.run.folder import is_used, numbered
from snugpack.trainer import Trainer

_END = "<|end|>"


def race(folder: Path | None, steps: int) -> dict[str, Any]:
    folder = folder or numbered(Path("snugpack-demo"))
    if is_used(folder):
        raise SnugpackError(f"{folder} already exists and is not empty. Choose another with --out.")
    folder.mkdir(parents=True, exist_ok=True)
    plans = floor_plans(2000)
    (folder / "floor-plans.jsonl").write_text("".join(json.dumps(plan) + "\n" for plan in plans))
    examples = [Plain(plan["prompt"], json.dumps(plan["completion"])) for plan in plans]
    tokenizer = _tokenizer([f"{example.prompt}{example.completion}" for example in examples])
    encoder = ExampleTokenizer(tokenizer, len(tokenizer))
    encoder.read_ahead(examples)
    paths = [path for example in examples for path in encoder.paths(example)]
    rows = [{"input_ids": path.tokens, "labels": path.labels} for path in paths]
    seconds, losses = {}, {}
    for name, kind in ("padded", transformers.Trainer), ("packed", Trainer):
        logger.info(f"Training {name}: {steps} steps of 16 floor plans.")
        trainer = _trainer(kind, tokenizer, rows, folder, steps)
        trainer.add_callback(bar := TrainingProgress())
        started = time.perf_counter()
        try:
            trainer.train()
        finally:
            bar.close()
        seconds[name] = time.perf_counter() - started
        losses[name] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    trainer.model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    _plot(losses, seconds, folder / "loss.png")
    return {
        "padded_seconds": round(seconds["padded"], 1),
        "packed_seconds": round(seconds["packed"], 1),
        "times_as_fast": round(seconds["padded"] / seconds["packed"], 2),
        "last_loss": {name: values[-1] for name, values in losses.items()},
        "largest_loss_difference": max(abs(a - b) for a, b in zip(*losses.values(), strict=True)),
        "loss_curves": str(folder / "loss.png"),
    }


def _tokenizer(texts: list[str]) -> Any:
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, vocab_size=512, special_tokens=[_END], show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END)


def _trainer(kind: type, tokenizer: Any, rows: list[Any], folder: Path, steps: int) -> Any:
    end = tokenizer.eos_token_id
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=end,
    )
    args = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_steps=steps,
        learning_rate=2e-3,
        warmup_steps=min(10, steps // 2),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    transformers.set_seed(0)
    collator = pad_rows if kind is transformers.Trainer else None
    trainer = kind(model=transformers.LlamaForCausalLM(config), args=args, train_dataset=rows, data_collator=collator)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _plot(losses: dict[str, list[float]], seconds: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    styles = ("#a9c3e6", 6), ("#d9600a", 1.5)
    for (name, values), (colour, width) in zip(losses.items(), styles, strict=True):
        axes.plot(
            range(1, len(values) + 1), values, label=f"{name}, {seconds[name]:.1f} s", color=colour, linewidth=width
        )
    axes.set(xlabel="step", ylabel="loss", title="The same run, padded and packed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)

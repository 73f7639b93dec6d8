"""Ten-turn chats on Qwen3.5's template, which gives each turn a path: snugpack train against TRL.

TRL computes one path for each chat, so it trains earlier turns in a context that they do not have at inference.
The model is that of hybrid_speed, with SmolLM2's tokenizer. A step is one chat.

python -m benchmarks.chat_speed [short] [long]
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks import harness, hybrid_speed
from benchmarks.harness import Result
from snugpack.data.padding import pad_rows
from snugpack.recipe import read_recipe
from snugpack.tasks.base import find_task

TURNS = 10
CASES = {  # a file, and the fields that make a turn
    "short": ("replies.jsonl", "prompt", "completion"),
    "long": ("math.jsonl", "question", "answer"),
}


def save_model(folder: Path) -> None:
    tokenizer = harness.smol_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "\n\n"])  # each is one token for Qwen
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3_5_nothink.jinja").read_text("utf-8")
    tokenizer.save_pretrained(folder)
    hybrid_speed.build("qwen3_5_text", vocab_size=len(tokenizer)).save_pretrained(folder)


def chats(case: str) -> list[dict[str, Any]]:
    """A chat of one turn to warm up, and then the one that is timed."""
    file, question, answer = CASES[case]
    rows = map(json.loads, harness.data_file(file).read_text("utf-8").splitlines())
    turns = [
        [{"role": "user", "content": row[question]}, {"role": "assistant", "content": row[answer]}] for row in rows
    ]
    return [{"messages": [message for turn in turns[:count] for message in turn]} for count in (1, TURNS)]


def own_trainer(model: Path, rows: list[dict[str, Any]]) -> Any:
    """Return the trainer that ``snugpack train`` makes."""
    data = model / "chats.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    training = {
        "output_dir": model / "run",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "gradient_checkpointing": "false",
        "bf16": "false",
        "disable_tqdm": "true",
    }
    words = [f"model.name={model}", f"data.train={data}", *(f"training.{k}={v}" for k, v in training.items())]
    return find_task(read_recipe(words)).trainer()


def own_step(model: Path, rows: list[dict[str, Any]]) -> tuple[Result, float]:
    """Also the work that the run says it saved."""
    trainer = own_trainer(model, rows)
    return harness.timed(lambda: trainer), trainer.state.log_history[1]["work_saved"]


def trl_trainer(model: Path, rows: list[dict[str, Any]]) -> Any:
    options = {"assistant_only_loss": True, "max_length": None, "gradient_checkpointing": False}
    return trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        harness.arguments(1, 1, trl.SFTConfig, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )


def stock_trainer(model: Path, rows: list[dict[str, Any]]) -> Any:
    """On a CPU, TRL's chunked loss is slower than the model's own."""
    tokenised = list(trl_trainer(model, rows).train_dataset.select_columns(["input_ids", "labels"]))
    args = harness.arguments(1, 1)
    return transformers.Trainer(transformers.AutoModelForCausalLM.from_pretrained(model), args, pad_rows, tokenised)


def race(case: str, model: Path) -> None:
    rows = chats(case)
    ours, saved = harness.isolated(partial(own_step, model, rows))
    print(f"{case} answers: {ours.seconds:.1f} s, for {1 - saved:.2f} times the tokens of one path a chat")
    for name, make in ("TRL", trl_trainer), ("the stock Trainer on TRL's rows", stock_trainer):
        peer = harness.isolated(partial(harness.timed, partial(make, model, rows)))
        print(f"  {name} {peer.seconds:.1f} s: {peer.seconds / ours.seconds:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        harness.isolated(partial(save_model, Path(folder)))
        for case in options.cases:
            race(case, Path(folder))


if __name__ == "__main__":
    main()

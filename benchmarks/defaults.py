"""Which rate and steps teach SmolLM2-135M a small task: the experiment behind the defaults of task=sft.

    python -m benchmarks.defaults [TRIAL]...

A trial such as units,50,16,1e-3,3,2 names the task, rows, LoRA rank (0: all weights), rate, epochs and step size. Each
prints one line of JSON: the loss on held-out rows, and the share of them that greedy decoding gets right.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import snugpack
from benchmarks.harness import MODEL, Row, arguments, data_file

Pair = tuple[str, str]
UNITS = [
    ("centimetres", "metres", 100),
    ("hours", "days", 24),
    ("metres", "kilometres", 1000),
    ("minutes", "hours", 60),
    ("days", "weeks", 7),
    ("grams", "kilograms", 1000),
]
CITIES = {"Lyon": "N", "Porto": "N", "Graz": "E", "Turin": "E", "Ghent": "S", "Leeds": "S", "Bonn": "W", "Cork": "W"}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def units() -> list[Pair]:
    """A way of answering, as in examples/chats.jsonl."""
    return [
        (f"How many {small} are {count} {large}?", f"{count} x {factor} = {count * factor} {small}.")
        for small, large, factor in UNITS
        for count in range(2, 16)
    ]


def orders() -> list[Pair]:
    """A format, and facts that the model cannot know: which depot serves which city."""
    forms = "Send {0} to {1} on {2}.\n", "{1} needs {0} by {2}.\n", "On {2}, {0} for {1}.\n"
    return [
        (form.format(count, city, day), f"{depot}/{day[:3].lower()}/{count}")
        for form in forms
        for count in range(1, 10)
        for city, depot in CITIES.items()
        for day in DAYS
    ]


def replies() -> list[Pair]:
    """Real, open-ended text, on which too much training shows."""
    rows = map(json.loads, data_file("replies.jsonl").read_text().splitlines())
    return [(row["prompt"], row["completion"]) for row in rows]


@dataclass(frozen=True)
class Task:
    pairs: Callable[[], list[Pair]]
    chat: bool  # on the Instruct model, through its template
    held_out: int


TASKS = {
    "units": Task(units, True, 34),
    "orders": Task(orders, False, 40),
    "replies": Task(replies, False, 60),
}


def encoded(pair: Pair, tokenizer: Any, chat: bool) -> Row:
    prompt, answer = pair
    if chat:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    asked, answered = tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


@torch.no_grad()
def scores(model: Any, rows: list[Row]) -> tuple[float, float]:
    """Greedy decoding gives the expected answer just if each of its tokens is the likeliest after those before it."""
    losses, right = [], 0
    for start in range(0, len(rows), 6):
        part = rows[start : start + 6]
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in part], True, fill)
            for key, fill in (("input_ids", 0), ("labels", -100))
        )
        for hidden, targets in zip(model.model(ids).last_hidden_state[:, :-1], labels[:, 1:], strict=True):
            logits, expected = model.lm_head(hidden[targets >= 0]).float(), targets[targets >= 0]
            losses.append(torch.nn.functional.cross_entropy(logits, expected, reduction="none"))
            right += torch.equal(logits.argmax(-1), expected)
    return torch.cat(losses).mean().item(), right / len(rows)


def trial(name: str, rows: int, rank: int, rate: float, epochs: int, step: int) -> dict[str, Any]:
    task, started = TASKS[name], time.process_time()
    source = MODEL + "-Instruct" * task.chat
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(source), task.pairs()
    random.Random(0).shuffle(pairs)
    samples = [encoded(pair, tokenizer, task.chat) for pair in pairs[: task.held_out + rows]]
    held, train = samples[: task.held_out], samples[task.held_out :]
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    args = arguments(step, step, learning_rate=rate, num_train_epochs=epochs, train_sampling_strategy="random")
    trainer = snugpack.Trainer(model=model, args=args, train_dataset=train, packing=snugpack.Packing(budget=2048))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model = (model.merge_and_unload() if rank else model).eval()
    loss, right = scores(model, held)
    settings = {"task": name, "rows": rows, "rank": rank, "rate": rate, "epochs": epochs, "step": step}
    result = {"steps": trainer.state.global_step, "loss": round(loss, 3), "right": round(right, 2)}
    return settings | result | {"cpu_seconds": round(time.process_time() - started)}


PUBLISHED = """
    units,50,16,2e-4,3,8 units,50,16,1e-3,3,2
    orders,50,16,2e-4,3,8 orders,50,16,1e-3,3,8 orders,50,16,1e-3,9,8 orders,50,16,1e-3,3,2
    orders,50,0,5e-5,3,8 orders,50,0,1.5e-4,3,2
    replies,2,16,0,1,2 replies,50,16,2e-4,3,8 replies,50,16,1e-3,3,8 replies,50,16,1e-3,9,8 replies,50,16,1e-3,3,2
    replies,500,16,2e-4,1,8 replies,500,16,1e-3,1,8
"""

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for words in sys.argv[1:] or PUBLISHED.split():
        name, rows, rank, rate, epochs, step = words.split(",")
        print(json.dumps(trial(name, int(rows), int(rank), float(rate), int(epochs), int(step))), flush=True)

"""TRL's trainers on real data and the real SmolLM2-135M with LoRA, for ``packed_speed``.

The first step only warms up, so its texts are cut short.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import datasets
import numpy as np
import peft
import transformers
import trl

from benchmarks import harness

_WARM_UP = 60  # characters


@dataclass(frozen=True)
class Run:
    rows: int  # in a micro-batch; for DPO, pairs
    steps: int = 1  # timed
    prompts: int = 4  # in a step of GRPO on dialogue
    answers: int = 8  # to each of those
    lora: bool = True
    checkpointing: bool = False

    def trainer(self, kind: Any, config: Any, step: int, rows: list[dict], own: Any = None, **options: Any) -> Any:
        transformers.set_seed(0)
        tokenizer = harness.smol_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        args = harness.arguments(
            step, self.rows, config, learning_rate=1e-6, gradient_checkpointing=self.checkpointing, **options
        )
        return kind(
            model=transformers.AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype="float32"),
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear") if self.lora else None,
            **(own or {}),
        )


def read(name: str) -> list[dict]:
    return [json.loads(line) for line in harness.data_file(name).read_text(encoding="utf-8").splitlines()]


def drawn(rows: list, step: int, steps: int) -> list:
    """Return the timed steps' rows, from the whole file."""
    return [rows[number] for number in np.random.default_rng(0).permutation(len(rows))[: step * steps]]


def with_warm_up(rows: list[dict], step: int) -> list[dict]:
    def short(row: dict) -> dict:
        return {name: value[:_WARM_UP] if isinstance(value, str) else value for name, value in row.items()}

    return [*map(short, rows[:step]), *rows]


def grpo_dialogue(run: Run) -> Any:
    """The model writes answers of up to 32 tokens to each prompt. The reward is their length, so no group ties."""
    rows = [{"prompt": row["prompt"]} for row in drawn(read("dialogue-state.jsonl"), run.prompts, run.steps)]

    def length(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    options = {"num_generations": run.answers, "max_completion_length": 32, "shuffle_dataset": False}
    rows = with_warm_up(rows, run.prompts)
    step = run.answers * run.prompts
    return run.trainer(trl.GRPOTrainer, trl.GRPOConfig, step, rows, {"reward_funcs": length}, **options)


def grpo_math(run: Run) -> Any:
    """The file's four answers to each of 8 prompts, with their rewards, take the place of generation."""
    groups = [list(rows) for _, rows in groupby(read("math-rollouts.jsonl"), lambda row: row["prompt"])]
    groups = drawn(groups, 8, run.steps)
    groups = [with_warm_up(group, 4)[:4] for group in groups[:8]] + groups
    answers = {group[0]["prompt"]: group for group in groups}

    def recorded(prompts: list[str], trainer: Any) -> dict[str, Any]:
        rows = [answers[prompt][number % 4] for number, prompt in enumerate(prompts)]
        prompt_ids, completion_ids = (
            trainer.processing_class([row[name] for row in rows]).input_ids for name in ("prompt", "completion")
        )
        rewards = [float(row["reward"]) for row in rows]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None, "recorded": rewards}

    def reward(recorded: list[float], **_: Any) -> list[float]:
        return recorded

    own, options = {"reward_funcs": reward, "rollout_func": recorded}, {"num_generations": 4, "shuffle_dataset": False}
    rows = [{"prompt": group[0]["prompt"]} for group in groups]
    return run.trainer(trl.GRPOTrainer, trl.GRPOConfig, 32, rows, own, **options)


def kto_dialogue(run: Run) -> Any:
    """Steps of 16 rows: for each of 8 prompts its own answer, which is good, and another prompt's, which is bad."""
    rows = drawn(read("dialogue-state.jsonl"), 8, run.steps)
    labelled = [
        {"prompt": row["prompt"], "completion": answer["completion"], "label": answer is row}
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
        for answer in (row, other)
    ]
    steps = np.arange(len(labelled)).reshape(-1, 16)
    labelled = [labelled[number] for number in np.random.default_rng(0).permuted(steps, axis=1).ravel()]
    return run.trainer(trl.KTOTrainer, trl.KTOConfig, 16, with_warm_up(labelled, 16), max_length=None)


def dpo_math(run: Run) -> Any:
    """Steps of 8 pairs."""
    rows = with_warm_up(drawn(read("math-preferences.jsonl"), 8, run.steps), 8)
    return run.trainer(trl.DPOTrainer, trl.DPOConfig, 8, rows, max_length=None)


def nothing(run: Run) -> Any:
    """SFT on steps of 8 random rows of 128 tokens: no padding, and nothing shared."""
    tokens = np.random.default_rng(0).integers(1, harness.VOCABULARY, (8 * (run.steps + 1), 128)).tolist()
    rows = [{"input_ids": row[:16] if number < 8 else row} for number, row in enumerate(tokens)]
    return run.trainer(trl.SFTTrainer, trl.SFTConfig, 8, rows, max_length=None)


CASES: dict[str, Callable[[Run], Any]] = {
    case.__name__: case for case in (grpo_dialogue, kto_dialogue, grpo_math, dpo_math, nothing)
}

"""Teach a small model to draw floor plans, with TRL's GRPO. It is rewarded for JSON whose rooms do not overlap.

This is a plain TRL script. Time it both ways:

    python examples/grpo_floor_plans.py
    snugpack run examples/grpo_floor_plans.py
"""

import argparse
import json
from itertools import combinations

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

RULES = (
    "You draw floor plans as JSON, on one line. Each room has a name and a box: its left, bottom, right and top edges, "
    "in metres. Rooms may touch, but must not overlap. Answer with the JSON alone."
)
SHOWN = [
    {"hall": [0, 0, 2, 4], "office": [2, 0, 6, 4]},
    {"kitchen": [0, 0, 4, 3], "pantry": [0, 3, 2, 5], "porch": [4, 0, 6, 3]},
    {"garage": [0, 0, 6, 3], "workshop": [0, 3, 6, 7]},
    {"lounge": [0, 0, 5, 5], "nursery": [5, 0, 8, 3], "laundry": [5, 3, 8, 5]},
]
ROOMS = ["kitchen", "bedroom", "bathroom", "study", "lounge", "hall"]


def request(names) -> dict[str, str]:
    return {"role": "user", "content": f"Draw a plan with these rooms: {', '.join(names)}."}


def prompts() -> Dataset:
    """Every request follows the same rules and worked examples."""
    opening = [{"role": "system", "content": RULES}]
    for plan in SHOWN:
        opening += [request(plan), {"role": "assistant", "content": json.dumps(plan)}]
    return Dataset.from_list([{"prompt": [*opening, request(names)]} for names in combinations(ROOMS, 3)])


def boxes_in(answer: str) -> list[list[float]] | None:
    """Return the rooms' boxes, or None if the answer is not a plan of two rooms or more."""
    try:
        boxes = [[float(edge) for edge in box] for box in json.loads(answer).values()]
    except (ValueError, TypeError, AttributeError):
        return None
    is_plan = len(boxes) > 1 and all(len(box) == 4 and box[0] < box[2] and box[1] < box[3] for box in boxes)
    return boxes if is_plan else None


def overlap(one: list[float], other: list[float]) -> bool:
    return all(max(one[axis], other[axis]) < min(one[axis + 2], other[axis + 2]) for axis in (0, 1))


def parses(completions, **_) -> list[float]:
    return [float(boxes_in(answer["content"]) is not None) for (answer,) in completions]


def rooms_apart(completions, **_) -> list[float]:
    """Return for each answer the share of its pairs of rooms that do not overlap."""
    rewards = []
    for (answer,) in completions:
        pairs = list(combinations(boxes_in(answer["content"]) or [], 2))
        rewards.append(sum(not overlap(*pair) for pair in pairs) / len(pairs) if pairs else 0.0)
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--out", default="runs/grpo-floor-plans")
    options = parser.parse_args()
    args = GRPOConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        num_generations=4,
        max_completion_length=64,
        temperature=0.7,
        learning_rate=1e-4,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(options.model, [parses, rooms_apart], args, prompts(), peft_config=adapter)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

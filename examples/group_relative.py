"""A group-relative policy update, with each prompt computed once for all its rollouts.

    python examples/group_relative.py examples/rollouts.jsonl --steps 2

Rows hold prompt, completion and reward, and a prompt's rollouts follow one another.
"""

import argparse
import json
from itertools import groupby, islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugpack

parser = argparse.ArgumentParser()
parser.add_argument("rollouts")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=5)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6)


def sample(row: dict) -> dict:
    prompt = tokenizer(row["prompt"]).input_ids
    answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


with open(options.rollouts, encoding="utf-8-sig") as lines:
    rows = [json.loads(line) for line in lines if line.strip()]
groups = (list(group) for _, group in groupby(rows, key=lambda row: row["prompt"]))
mixed = (group for group in groups if len({row["reward"] for row in group}) > 1)  # equal rewards give no gradient

for step, group in enumerate(islice(mixed, options.steps), 1):
    samples = [sample(row) for row in group]
    rewards = torch.tensor([float(row["reward"]) for row in group], device=device)
    advantages = (rewards - rewards.mean()) / rewards.std()

    before = torch.stack([values.mean() for values in snugpack.logprobs(model, samples)])
    (-(advantages * before).mean()).backward()
    optimiser.step()
    optimiser.zero_grad()

    with torch.no_grad():
        after = torch.stack([values.mean() for values in snugpack.logprobs(model, samples)])
    print(f"step {step}: advantage-weighted log-probability changed by {(advantages * (after - before)).mean():+.4f}")

"""Eight questions about each picture on a CPU, against the stock Trainer's fastest setting on the same steps of 8.

The model has SmolVLM-256M's widths and processor, at five tiles a picture. It has a twelfth of the tower's layers, and
a tenth of the language model's layers and vocabulary. The pictures are processed before the clock starts.

python -m benchmarks.picture_speed [--steps 1]
"""

import argparse
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import snugpack
from benchmarks import harness
from snugpack.data.padding import pad_rows
from snugpack.data.parser import Parser
from snugpack.plan.prefixes import find_prefixes

MODEL, TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct", 3.0
LAYERS = 3
PLACEHOLDER = harness.vocabulary(LAYERS) - 1
PARSER = Parser(picture_token=PLACEHOLDER)
QUESTIONS = {
    "What is in the picture?": "A grey heron that stands in shallow water, with reeds behind it and a bridge far off.",
    "How many birds are there?": "One.",
    "Which season is it, and how can you tell?": "Late autumn. The reeds are brown, and the trees have no leaves.",
    "Is the bird flying?": "No, it stands on one leg.",
    "Describe the light.": "It is low and warm, as in the hour before sunset, and it throws long shadows to the left.",
    "Where might this be?": "Beside a slow river or a canal, somewhere in a flat and temperate country.",
    "Write a caption of five words.": "Still water, still more patience.",
    "Are there any people?": "No, although the bridge shows that some live nearby.",
}


def step_rows(processor: Any, seed: int) -> list[dict[str, Any]]:
    picture = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (768, 1024, 3), dtype=np.uint8))
    rows = []
    for question, answer in QUESTIONS.items():
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[prompt], images=[[picture]], size={"longest_edge": 1024}, return_tensors="pt")
        asked = inputs["input_ids"][0].numpy()
        ids = np.r_[asked, processor.tokenizer(f" {answer}<end_of_utterance>")["input_ids"]]
        ids = np.where(ids == processor.image_token_id, PLACEHOLDER, ids % PLACEHOLDER)
        pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
        rows.append({"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(asked), -100, ids), **pixels})
    return rows


def trainer(kind: Any, config: Any, rows: list[dict[str, Any]], micro_batch: int, *, frozen: bool) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.vision_model.requires_grad_(not frozen)
    return kind(model, harness.arguments(len(QUESTIONS), micro_batch), partial(pad_rows, parser=PARSER), rows)


def race(config: Any, rows: list[dict[str, Any]], micro_batches: list[int], *, frozen: bool) -> bool:
    print("The tower is frozen" if frozen else "All weights train", flush=True)
    arms = {"snugpack": (snugpack.Trainer, 8)}
    arms |= {f"padded, {size} a micro-batch": (transformers.Trainer, size) for size in micro_batches}
    results = {}
    for arm, (kind, size) in arms.items():
        make = partial(trainer, kind, config, rows, size, frozen=frozen)
        result = results[arm] = harness.isolated(partial(harness.timed, make))
        print(f"  {arm:28}{result.seconds:7.1f} s{result.peak / 1e6:8,.0f} MB", flush=True)
    harness.check_same_losses(results)
    ours = results.pop("snugpack")
    return harness.judge("against the fastest", min(peer.seconds for peer in results.values()) / ours.seconds, TARGET)


def make_steps(count: int) -> list[list[dict[str, Any]]]:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    steps = [step_rows(processor, seed) for seed in range(count)]
    return [[{name: np.asarray(values) for name, values in row.items()} for row in step] for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1, help="timed, after a short one to warm up")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 8], help="those that the peer may use")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(MODEL, image_token_id=PLACEHOLDER)
    config.vision_config.num_hidden_layers = 1
    config.text_config.update({"num_hidden_layers": LAYERS, "vocab_size": PLACEHOLDER + 1})
    steps = harness.isolated(partial(make_steps, options.steps))  # a process that has used torch's threads cannot fork
    text = {"input_ids": np.array([5, 6]), "labels": np.array([5, 6])}
    rows = [steps[0][0], *[text] * (len(QUESTIONS) - 1), *(row for step in steps for row in step)]
    ratio = harness.isolated(partial(token_ratio, steps))
    print(f"Token ratio {ratio:.2f}")
    outcomes = [race(config, rows, options.micro_batches, frozen=frozen) for frozen in (False, True)]
    sys.exit(not all(outcomes))


def token_ratio(steps: list[list[dict[str, Any]]]) -> float:
    trees = [find_prefixes([PARSER(row)[0].paths[0] for row in step]) for step in steps]
    return sum(tree.lengths.sum() for tree in trees) / sum(tree.cost() for tree in trees)


if __name__ == "__main__":
    main()

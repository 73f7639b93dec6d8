"""Fine-tune a pixel model on photographs of mixed sizes, and compare the held-out loss of each bucket.

    python benchmarks/image_finetune.py PHOTOS --out DIR

Every fourth image of each bucket is held out. All three models meet the same noise at the same timesteps.
"""

import json
import shutil
from argparse import ArgumentParser
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from snugpack.diffusion.images.folder import Rules, read_folder
from snugpack.plan.planner import Step
from snugpack.runner import Runner
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion, Pictures
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import find_task


def hold_out(photos, folder, max_pixels):
    buckets = defaultdict(list)
    for photo in read_folder(photos, Rules(snap=8, max_pixels=max_pixels, least_side=8)):
        buckets[photo.frame.size].append(photo)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for photo in (photo for bucket in buckets.values() if len(bucket) > 1 for photo in bucket[::4]):
        shutil.copy(photo.path, folder / f"{photo.digest}{photo.path.suffix}")


@torch.no_grad()
def held_out_losses(task, draws):
    """For each held-out image, the mean over its draws."""
    runner, held, losses = Runner(task.model.eval(), task.planner), task.data.held[""], []
    for row in range(len(held)):
        step = Step(samples=[held[row + draw * len(held)] for draw in range(draws)], budget=8192, training=False)
        losses.append(runner.run(task.planner.plan(step).passes).loss.item())
    return losses


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--max-pixels", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--draws", type=int, default=20)
    options = parser.parse_args()
    hold_out(options.photos, options.out / "held-out", options.max_pixels)

    losses = {}
    for leftovers in "mix", "resample":
        recipe = Recipe(
            task="diffusion",
            model=Model(name=options.model),
            data=Data(train=str(options.photos), eval=str(options.out / "held-out"), max_pixels=options.max_pixels),
            diffusion=Diffusion(leftovers=leftovers, pictures=Pictures(count=8, steps=15)),
        )
        training = {"output_dir": str(options.out / leftovers), "num_train_epochs": options.epochs}
        task = find_task(replace(recipe, training=training | {"save_strategy": "no", "logging_steps": 500}))
        if not losses:
            losses["before"] = held_out_losses(task, options.draws)
        task.trainer().train()
        losses[leftovers] = held_out_losses(task, options.draws)

    trained, held = (
        np.array(["{}x{}".format(*each.size) for each in rows]) for rows in (task.data.train, task.data.held[""])
    )
    (options.out / "losses.json").write_text(json.dumps({"bucket": held.tolist(), **losses}))
    print("| Bucket | Trained on | Held out | Before | After `mix` | After `resample` |\n|---|--:|--:|--:|--:|--:|")
    for bucket in *sorted(set(held)), "all":
        rows, count = (held == bucket) | (bucket == "all"), ((trained == bucket) | (bucket == "all")).sum()
        means = " | ".join(f"{np.array(each)[rows].mean():.5f}" for each in losses.values())
        print(f"| {bucket} | {count} | {rows.sum()} | {means} |")
    for first, second in ("mix", "before"), ("resample", "before"), ("mix", "resample"):
        change = np.subtract(losses[first], losses[second])
        error = change.std(ddof=1) / len(change) ** 0.5
        print(f"{first} less {second}: {change.mean():+.5f}, standard error {error:.5f} over images")


if __name__ == "__main__":
    main()

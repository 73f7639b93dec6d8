"""Is an epoch of superbatches faster than batch size 1 with accumulation?

    SNUGPACK_DATA=... python benchmarks/image_steps.py

A LoRA trains on a random model laid out as Stable Diffusion 1.5, on two real histograms of sizes, at 8 images a step.
On a GPU the model and the sizes are the real ones, in bf16. On a CPU the model is a tenth as wide and the sides are a
quarter as long, with every bucket kept apart. The peer is a bare PyTorch loop whose noised inputs are made in advance.
Our time is that of the whole Trainer, reading latents and drawing noise included.
"""

import json
import os
import string
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, TrainerCallback
from transformers.trainer_callback import PrinterCallback

from snugpack import superbatches
from snugpack.diffusion.loss import describe
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion, Pictures
from snugpack.settings.model import Lora, Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import find_task

BATCH = 8
FOLDERS = ["autocropped:8", "uncropped:8", "uncropped:1"]
CUDA = torch.cuda.is_available()


def write_model(folder, width):
    """Only the configurations matter, since the weights are made at random."""
    text = (
        {"hidden_size": 768, "num_hidden_layers": 12} if width == 320 else {"hidden_size": 96, "num_hidden_layers": 2}
    )
    words = [*string.ascii_lowercase, *(c + "</w>" for c in string.ascii_lowercase), "<|startoftext|>", "<|endoftext|>"]
    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=(width, 2 * width, 4 * width, 4 * width), cross_attention_dim=text["hidden_size"]
        )
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
        vae = AutoencoderKL(block_out_channels=(4,) * 4, norm_num_groups=2, mid_block_add_attention=False, **blocks)
        config = CLIPTextConfig(num_attention_heads=12, intermediate_size=4 * text["hidden_size"], **text)
        encoder = CLIPTextModel(config)
    tokenizer = CLIPTokenizer({word: at for at, word in enumerate(words)}, [], model_max_length=77)
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, None, False).save_config(folder)
    for name, part in ("unet", unet), ("vae", vae), ("scheduler", scheduler):
        part.save_config(folder / name)
    config.save_pretrained(folder / "text_encoder")
    tokenizer.save_pretrained(folder / "tokenizer")


def write_images(folder, histogram, snap, shrink):
    """Each bucket moves to the nearest multiples of 8 that no other bucket has taken."""
    buckets = Counter()
    for size, count in histogram.items():
        buckets[tuple(int(side) // snap * snap for side in size.split("x"))] += count
    folder.mkdir()
    free, rng = set(product(range(64, 1024, 8), repeat=2)), np.random.default_rng(0)
    for (width, height), count in buckets.most_common():
        size = min(free, key=lambda s: ((s[0] - width / shrink) ** 2 + (s[1] - height / shrink) ** 2, s))
        free.remove(size)
        for at in range(count):
            Image.new("RGB", size, tuple(rng.integers(256, size=3).tolist())).save(folder / f"{size}{at}.png")


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    """Times each epoch, and lets the peer take its turn in between, so that both meet the same machine."""

    def __init__(self, between):
        self.between, self.seconds = between, []

    def on_epoch_begin(self, *args, **kwargs):
        self.start = now()

    def on_epoch_end(self, *args, **kwargs):
        self.seconds.append(now() - self.start)
        self.between()


def accumulate(task, device):
    inputs = [
        [
            part[None].to(device)
            for part in (*task.planner.loss.noised(each, 0), torch.tensor(each.ids), describe(each.photo.frame))
        ]
        for each in task.data.train
    ]
    trained = [weight for weight in task.model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    start = now()
    for at, (noisy, timestep, target, ids, frames) in enumerate(inputs, 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=CUDA):
            guess = task.model(noisy, timestep, ids, frames)
        (torch.nn.functional.mse_loss(guess.float(), target) / BATCH).backward()
        if at % BATCH == 0 or at == len(inputs):
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.step()
            optimiser.zero_grad()
    return now() - start


def race(model, images, leftovers, epochs, peer):
    """Seconds for each image in the fastest epoch, and the passes of an epoch. The peer's times join ``peer``."""
    recipe = Recipe(
        task="diffusion",
        model=Model(name=str(model), init="random", lora=Lora(rank=16)),
        data=Data(train=str(images)),
        diffusion=Diffusion(caption="a photo", leftovers=leftovers, pictures=Pictures(count=0)),
    )
    options = {"per_device_train_batch_size": BATCH, "save_strategy": "no", "disable_tqdm": True, "bf16": CUDA}
    options |= {"output_dir": str(model.parent / "run"), "num_train_epochs": epochs, "logging_steps": 500}
    task = find_task(replace(recipe, training=options))
    clock = Clock(lambda: leftovers == "mix" and peer.append(accumulate(task, task.args.device) / len(task.data.train)))
    trainer = task.trainer()
    trainer.add_callback(clock)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    steps = superbatches([each.size for each in task.data.train], BATCH, leftovers=leftovers, budget=trainer.budget)
    return min(clock.seconds) / sum(len(one) for step in steps for one in step), sum(map(len, steps))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3 if CUDA else 1, help="the fastest one counts")
    parser.add_argument("--width", type=int, default=320 if CUDA else 32, help="channels of the UNet's first level")
    parser.add_argument("--shrink", type=int, default=1 if CUDA else 4, help="divide the sides by this")
    parser.add_argument("--only", choices=FOLDERS, help="one folder and snap")
    options = parser.parse_args()
    if "SNUGPACK_DATA" not in os.environ:
        return print("Skipped: SNUGPACK_DATA does not name the folder that holds image-sizes.json.")
    histograms = json.loads((Path(os.environ["SNUGPACK_DATA"]) / "image-sizes.json").read_text())
    print("| Folder | Accumulation, images/s | `mix`: passes | speed | `resample`: passes | speed |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SNUGPACK_CACHE"] = scratch
        write_model(model := Path(scratch, "model"), options.width)
        for name, snap in (folder.split(":") for folder in ([options.only] if options.only else FOLDERS)):
            write_images(images := Path(scratch, f"{name}{snap}"), histograms[name], int(snap), options.shrink)
            peer = []
            ours = [race(model, images, leftovers, options.epochs, peer) for leftovers in ("mix", "resample")]
            cells = " | ".join(f"{passes} | {min(peer) / seconds:.2f}x" for seconds, passes in ours)
            print(f"| `{name}`, snap {snap} | {1 / min(peer):.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""The commands as a user runs them, and what they leave behind."""

import json

import numpy as np
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from snugpack.cli import app

UNET = "unet/diffusion_pytorch_model.safetensors"
# Adam would hide a wrong scale of the gradient, and so would clipping.
PLAIN = ["training.optim=sgd", "training.learning_rate=0.5", "training.max_grad_norm=0", "training.use_cpu=true"]
QUICK = ["task=diffusion", "training.num_train_epochs=2", "diffusion.pictures.count=0"]


def snugpack(command, *words):
    result = CliRunner().invoke(app, [command, *QUICK, *words, "--json"], catch_exceptions=False)
    return json.loads(result.stdout) if result.exit_code == 0 else result.stderr


def distance(first, second, start=None):
    """Between two files of weights, against how far the second has moved from the start."""
    vectors = [torch.cat([t.flatten() for _, t in sorted(load_file(p).items())]) for p in (first, second, start) if p]
    return ((vectors[0] - vectors[1]).norm() / (vectors[1] - (vectors[2] if start else 0)).norm()).item()


def losses(folder):
    return [
        entry["loss"]
        for entry in json.loads((folder / "trainer_state.json").read_text())["log_history"]
        if "loss" in entry
    ]


def stock_picture(pipe, prompt="a cat", seed=7, **options):
    pipe.set_progress_bar_config(disable=True)
    options = {
        "negative_prompt": "",
        "width": 24,
        "height": 16,
        "num_inference_steps": 2,
        "guidance_scale": 7.0,
    } | options
    return np.asarray(pipe(prompt, generator=torch.Generator().manual_seed(seed), **options).images[0]).astype(int)

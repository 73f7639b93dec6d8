from dataclasses import dataclass
from functools import cache
from typing import Any

import pytest
import torch

from snugpack import Packing
from snugpack.diffusion.denoiser import load_denoiser
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.loss import Denoising
from snugpack.diffusion.opening import open_model
from snugpack.diffusion.planner import ImagePlanner
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.reading import read_examples
from snugpack.runner import Runner
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion
from snugpack.settings.model import Lora, Model
from snugpack.settings.recipe import Recipe
from tests.diffusion import tiny
from tests.diffusion.kit import snugpack


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny pipeline."""

    @cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        tiny.pipeline(family).save_pretrained(path)
        return path

    return folder


@dataclass
class Rig:
    source: Pretrained
    prompts: Any
    vae: Any
    train: Any
    latents: Latents
    model: Any
    settings: Diffusion

    def planner(self, seed=0, mode="auto", **options):
        loss = Denoising(self.latents, self.source.scheduler(), seed=seed, settings=self.settings, prompts=self.prompts)
        options = {"step_size": len(self.train), "cpu_budget": self.source.cpu_budget} | options
        return ImagePlanner(loss, Packing(mode=mode), self.train, **options)

    def backward(self, planner, passes):
        return Runner(self.model, planner).run(passes, "step").loss.item()


@pytest.fixture
def rig(saved, tmp_path):
    """The parts of a run, with the trained weights moved off their start so that every one of them matters."""

    def build(family, lora=Lora(), data=None, **settings):  # noqa: B008
        model = Model(name=str(saved(family)), lora=lora)
        data = data or Data(train=str(tiny.write_images(tmp_path / "images")))
        recipe = Recipe(task="diffusion", model=model, data=data, diffusion=Diffusion(**settings))
        source, _, prompts = open_model(recipe)
        train = read_examples(recipe, source, prompts, 0).train
        vae = source.vae()
        latents = Latents(tmp_path / "cache", vae, source.unet_config["in_channels"])
        latents.fill([example.photo for example in train], torch.device("cpu"))
        denoiser = load_denoiser(source, recipe.diffusion, prompts, torch.float32)
        torch.manual_seed(1)
        for weight in denoiser.parameters():
            if weight.requires_grad and (lora.rank or recipe.diffusion.token):
                weight.data += 0.1 * torch.randn_like(weight)
        return Rig(source, prompts, vae, train, latents, denoiser, recipe.diffusion)

    return build


@pytest.fixture
def images(tmp_path):
    return tiny.write_images(tmp_path / "images")


@pytest.fixture
def train(saved, images, tmp_path):
    def run(family, out, *words):
        paths = f"model.name={saved(family)}", f"data.train={images}", f"training.output_dir={tmp_path / out}"
        return snugpack("train", *paths, "training.per_device_train_batch_size=4", "packing.budget=1200", *words)

    return run

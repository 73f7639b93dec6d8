from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pytest
import torch

from snugpack.diffusion.denoiser import load_denoiser
from snugpack.diffusion.examples import read_examples
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.objective import DiffusionObjective
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion
from snugpack.settings.model import Lora, Model
from snugpack.settings.recipe import Recipe
from tests.diffusion import tiny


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

    def objective(self, **options):
        options = {"step_size": len(self.train), "seed": 0, "cpu_budget": self.source.cpu_budget} | options
        return DiffusionObjective(self.train, self.latents, self.source.scheduler(), **options)


@pytest.fixture
def rig(saved, tmp_path):
    """The parts of a run, with the trained weights moved off their start so that every one of them matters."""

    def build(family, lora=Lora(), **settings):  # noqa: B008
        model = Model(name=str(saved(family)), lora=lora)
        recipe = Recipe(task="diffusion", model=model, data=Data(train=str(tiny.write_images(tmp_path / "images"))))
        recipe = replace(recipe, diffusion=Diffusion(**settings))
        source = Pretrained.open(model)
        prompts = (
            Prompts(source.tokenizers(), recipe.diffusion.token, recipe.diffusion.vectors)
            if source.vae_config
            else None
        )
        train, _ = read_examples(recipe, source, prompts, 0)
        vae = source.vae()
        latents = Latents(tmp_path / "cache", vae, source.unet_config["in_channels"])
        latents.fill([example.photo for example in train], torch.device("cpu"))
        denoiser = load_denoiser(source, recipe.diffusion, prompts, torch.float32)
        torch.manual_seed(1)
        for weight in denoiser.parameters():
            if weight.requires_grad and (lora.rank or settings):
                weight.data += 0.1 * torch.randn_like(weight)
        return Rig(source, prompts, vae, train, latents, denoiser)

    return build

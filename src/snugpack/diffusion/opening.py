"""A recipe's model, with the settings that depend on it checked and settled."""

from typing import Any

import torch
from torch import Tensor

from snugpack.diffusion.denoiser import Denoiser
from snugpack.diffusion.embedding import with_stored_vectors
from snugpack.diffusion.lora import open_lora
from snugpack.diffusion.loss import describe
from snugpack.diffusion.prediction import smooth_picture, try_prediction
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.settings.diffusion import Diffusion
from snugpack.settings.recipe import Recipe
from snugpack.vision.pixels import Frame

_FOR_CAPTIONS = {"max_token_length", "shuffle_caption", "caption_dropout_rate", "clip_skip", "text_encoder_lr"}
_TRIAL_CELLS = 32


def open_model(recipe: Recipe) -> tuple[Pretrained, Diffusion, Prompts | None]:
    """Loads no network. A pixel model has no prompts."""
    settings = recipe.diffusion
    source = Pretrained.open(recipe.model).scheduled(
        prediction_type=settings.prediction, rescale_betas_zero_snr=settings.zero_terminal_snr
    )
    if settings.zero_terminal_snr and source.prediction != "v_prediction":
        raise SnugpackError(
            "diffusion.zero_terminal_snr is for models that predict velocity. If this is one, set "
            "diffusion.prediction=v_prediction."
        )
    if not source.encoder_names:
        if settings.token or recipe.model.uses_lora:
            raise SnugpackError(
                f"{recipe.model.name} is a pixel model, which trains all its weights. "
                "diffusion.token and model.lora are for Stable Diffusion."
            )
        keys = sorted(_FOR_CAPTIONS & settings.given().keys())
        if keys:
            raise SnugpackError(f"{recipe.model.name} is a pixel model, and reads no text. Remove diffusion.{keys[0]}.")
        return source, settings, None
    source.unread_layers(settings.clip_skip)
    if recipe.model.lora.weights:
        open_lora(recipe.model.lora.weights)
    settings = with_stored_vectors(settings)
    return source, settings, Prompts(source.tokenizers(), settings.token, settings.vectors, settings.max_token_length)


@torch.no_grad()
def with_tried_prediction(
    source: Pretrained, settings: Diffusion, prompts: Prompts | None, model: Denoiser, vae: Any, device: torch.device
) -> Pretrained:
    """A single file need not say whether it predicts noise or velocity, so it denoises one picture to show that."""
    if source.single is None or prompts is None or settings.prediction or source.single.says_velocity:
        return source
    side = _TRIAL_CELLS * source.latent_side
    clean = vae.encode(smooth_picture(side)).latent_dist.mean * vae.config.scaling_factor
    ids, frames = torch.tensor([prompts.ids("", 0)]), describe(Frame((side, side), (side, side), (side, side)))[None]

    def predict(noisy: Tensor, timestep: Tensor) -> Tensor:
        return model.to(device)(*(each.to(device) for each in (noisy, timestep, ids, frames)))

    found, named = try_prediction(predict, clean, source.scheduler().alphas_cumprod), source.single.file.named
    if found not in (None, source.prediction):
        say_once(f"{named} behaves as a model with diffusion.prediction={found} does, and is taken for one.")
    elif found is None and source.single.family == "v2":
        say_once(
            f"{named} does not show what it predicts, so diffusion.prediction={source.prediction} is assumed. Stable "
            "Diffusion 2 has v_prediction at 768 pixels, and epsilon at 512."
        )
    return source.scheduled(prediction_type=found)

"""Trained weights, in the files that diffusers, AUTOMATIC1111 and ComfyUI read."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import logging

from snugpack.diffusion.denoiser import Denoiser
from snugpack.diffusion.lora_names import lora_layers
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.tensor_file import EMBEDDING, LORA
from snugpack.files import replacing
from snugpack.private.models import CLASS_NAME


def save_additions(model: Denoiser, token: str | None, folder: Path) -> None:
    """Write the LoRA and the embedding, whichever were trained."""
    for name, tensors in (LORA, _lora(model)), (EMBEDDING, _embedding(model, token)):
        if tensors:
            with replacing(folder / name) as draft:
                save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, draft)


def save_pipeline(model: Denoiser, source: Pretrained, vae: Any, folder: Path) -> None:
    """Write a whole pipeline in float32, with any LoRA merged into its weights.

    Frozen weights may have trained rounded to 16 bits, so they are read again.
    """
    random, whole = source.settings.init == "random", not source.settings.uses_lora
    kind = getattr(diffusers, source.scheduler_config[CLASS_NAME])
    unet = model.unet if whole else _merged(model.unet, source.unet(torch.float32), random)
    parts = {"unet": unet, "scheduler": kind.from_config(source.scheduler_config)}
    encoders = zip(
        source.encoder_names, model.encoders, source.encoders(torch.float32), source.tokenizers(), strict=True
    )
    for name, trained, base, tokenizer in encoders:
        parts |= {
            "vae": vae,
            name: _merged(trained, base, random),
            name.replace("text_encoder", "tokenizer"): tokenizer,
        }
    if len(model.encoders) == 1:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Importing a pipeline asks for torchvision, which saving one does not need.
    try:
        getattr(diffusers, source.pipeline)(**parts).save_pretrained(folder)
    finally:
        logging.set_verbosity(verbosity)


def _lora(model: Denoiser) -> dict[str, Tensor]:
    """Kohya's names. ``alpha`` is stored as it is, and readers scale by alpha over rank."""
    tensors = {}
    for key, layer in lora_layers([model.unet, *model.encoders]):
        tensors[f"{key}.lora_down.weight"] = layer.lora_A["default"].weight
        tensors[f"{key}.lora_up.weight"] = layer.lora_B["default"].weight
        tensors[f"{key}.alpha"] = torch.tensor(float(layer.lora_alpha["default"]))
    return tensors


def _embedding(model: Denoiser, token: str | None) -> dict[str, Tensor]:
    if token is None:
        return {}
    names = ["clip_l", "clip_g"] if len(model.encoders) == 2 else [token]
    return {name: encoder.get_input_embeddings().vectors for name, encoder in zip(names, model.encoders, strict=True)}


@torch.no_grad()
def _merged(trained: nn.Module, base: nn.Module, random: bool) -> nn.Module:
    """``base`` with the updates of ``trained``. Weights that began at random cannot be read again, and are copied."""
    if random:
        state = trained.state_dict()
        base.load_state_dict({key.replace(".base_layer.", "."): state[key] for key in state if ".lora_" not in key})
    for name, layer in trained.named_modules():
        if isinstance(layer, LoraLayer):
            up, down = (side["default"].weight.cpu().flatten(1) for side in (layer.lora_B, layer.lora_A))
            weight = base.get_parameter(f"{name}.weight")
            weight.data = weight + layer.scaling["default"] * (up @ down).reshape(weight.shape)
    return base

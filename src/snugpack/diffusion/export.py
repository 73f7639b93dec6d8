"""Trained weights, in the files that diffusers, AUTOMATIC1111 and ComfyUI read."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import diffusers
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import logging

from snugpack.diffusion.denoiser import Denoiser
from snugpack.diffusion.pretrained import Pretrained
from snugpack.files import replacing

# The names that diffusers looks for when it is given a folder.
LORA = "pytorch_lora_weights.safetensors"
EMBEDDING = "learned_embeds.safetensors"


def save_additions(model: Denoiser, token: str | None, folder: Path) -> None:
    """Write the LoRA and the embedding, whichever were trained."""
    for name, tensors in (LORA, _lora(model)), (EMBEDDING, _embedding(model, token)):
        if tensors:
            with replacing(folder / name) as draft:
                save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, draft)


def save_pipeline(model: Denoiser, source: Pretrained, vae: Any, folder: Path) -> None:
    """Write a whole pipeline, with any LoRA merged into its weights."""
    kind = getattr(diffusers, source.scheduler_config["_class_name"])
    parts = {"unet": _merged(model.unet), "scheduler": kind.from_config(source.scheduler_config)}
    for name, encoder, tokenizer in zip(source.encoder_names, model.encoders, source.tokenizers(), strict=True):
        parts |= {"vae": vae, name: _merged(encoder), name.replace("text_encoder", "tokenizer"): tokenizer}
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
    encoders = ["lora_te1", "lora_te2"] if len(model.encoders) == 2 else ["lora_te"]
    tensors = {}
    for prefix, part in ("lora_unet", model.unet), *zip(encoders, model.encoders, strict=False):
        for name, layer in part.named_modules():
            if isinstance(layer, LoraLayer):
                # transformers 5 dropped the text_model level from CLIPTextModel, but the other tools expect it.
                path = name if part is model.unet else "text_model." + name.removeprefix("text_model.")
                key = f"{prefix}_{path.replace('.', '_')}"
                tensors[f"{key}.lora_down.weight"] = layer.lora_A["default"].weight
                tensors[f"{key}.lora_up.weight"] = layer.lora_B["default"].weight
                tensors[f"{key}.alpha"] = torch.tensor(float(layer.lora_alpha["default"]))
    return tensors


def _embedding(model: Denoiser, token: str | None) -> dict[str, Tensor]:
    if token is None:
        return {}
    names = ["clip_l", "clip_g"] if len(model.encoders) == 2 else [token]
    return {name: encoder.get_input_embeddings().vectors for name, encoder in zip(names, model.encoders, strict=True)}


def _merged(part: nn.Module) -> nn.Module:
    if not any(isinstance(layer, LoraLayer) for layer in part.modules()):
        return part
    # The copy shares every weight but those that merging changes, so it costs little memory.
    changed = {id(layer.get_base_layer().weight) for layer in part.modules() if isinstance(layer, LoraLayer)}
    part = deepcopy(part, {id(weight): weight for weight in part.parameters() if id(weight) not in changed})
    for name, layer in list(part.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            part.set_submodule(name, layer.get_base_layer())
    del part.peft_config
    return part

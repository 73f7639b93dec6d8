"""The names that a LoRA's layers have in a file, which are those of kohya's sd-scripts."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

_ORIGINAL = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}


def lora_layers(parts: Sequence[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Return each adapted layer of the UNet and the encoders, by the name that it has in a file."""
    for at, part in enumerate(parts):
        for name, layer in part.named_modules():
            if isinstance(layer, LoraLayer):
                yield _stored_name(name, at, len(parts)), layer


def layers_by_name(parts: Sequence[nn.Module]) -> dict[str, tuple[int, str]]:
    """Return the part and the layer for each name that a file may use.

    kohya's for SDXL use the UNet's original names.
    """
    places = {}
    for at, part in enumerate(parts):
        for name in plain_layers(part):
            for spelling in name, name if at else _original_name(name, part):
                places[_stored_name(spelling, at, len(parts))] = at, name
    return places


def _stored_name(name: str, at: int, parts: int) -> str:
    if at and name != "text_projection":
        # transformers 5 dropped the text_model level from CLIPTextModel, but the other tools expect it.
        name = "text_model." + name.removeprefix("text_model.")
    return f"lora_{'unet' if not at else 'te' if parts == 2 else f'te{at}'}_{name.replace('.', '_')}"


def _original_name(name: str, unet: Any) -> str:
    """The original UNet numbers its layers straight through, and counts a change of resolution as one."""
    match = re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)", name)
    if not match:
        return _ORIGINAL.get(name, name)
    side, level, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    rest, span = _ORIGINAL.get(rest, rest), len(unet.up_blocks[0].resnets)
    if side == "mid":
        return f"middle_block.{2 * index if kind == 'resnets' else 1}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{span * (level + 1)}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{span * (level + 1) - 1}.{1 + hasattr(unet.up_blocks[level], 'attentions')}.conv"
    block = f"input_blocks.{span * level + index + 1}" if side == "down" else f"output_blocks.{span * level + index}"
    return f"{block}.{int(kind == 'attentions')}.{rest}"


def plain_layers(part: nn.Module) -> list[str]:
    return [name for name, layer in part.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]

"""A LoRA on the UNet and the text encoders: a new one, or one from a file with kohya's names."""

from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from snugpack.diffusion.lora_names import layers_by_name, plain_layers
from snugpack.diffusion.tensor_file import A_LORA, LORA, TensorFile
from snugpack.errors import SnugpackError
from snugpack.settings.model import Lora

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "q_proj", "k_proj", "v_proj", "out_proj")
# The parts whose layers have names that diffusers, AUTOMATIC1111 and ComfyUI all understand.
_PORTABLE = (".attentions.", ".resnets.", "encoder.layers.")
_DOWN, _UP, _ALPHA = "lora_down.weight", "lora_up.weight", "alpha"


def add_lora(unet: nn.Module, encoders: Sequence[nn.Module], unread: Sequence[int], lora: Lora) -> None:
    """``unread`` says for each encoder how many of its last layers have no part in the loss."""
    others = sorted(lora.given().keys() - {"rank", "alpha", "targets", "merge", "weights"})
    if others:
        raise SnugpackError(f"model.lora.{others[0]} is for models of text, not for task=diffusion. Remove it.")
    parts = [unet, *encoders]
    idle = [set(), *map(_last_layers, encoders, unread)]
    if lora.weights:
        _go_on(parts, idle, lora)
        return
    alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
    for part, names in zip(parts, _targets(parts, idle, lora), strict=True):
        if names:
            inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=names), part)
    for weight in (weight for part in parts for weight in part.parameters() if weight.requires_grad):
        weight.data = weight.data.float()


def open_lora(name: str) -> TensorFile:
    file = TensorFile.open("model.lora.weights", name, LORA)
    if file.kind != A_LORA:
        raise SnugpackError(f"{file.named} is {file.kind}. Name a LoRA.")
    for key in file.shapes:
        layer, _, end = key.partition(".")
        if end not in (_DOWN, _UP, _ALPHA) or not all(f"{layer}.{each}" in file.shapes for each in (_DOWN, _UP)):
            raise SnugpackError(
                f"{file.named} holds {key}. Only a plain LoRA or LoCon with kohya's names can go on, in which each "
                f"layer has {_DOWN}, {_UP} and {_ALPHA}. LoHa, LoKr, DoRA and diffusers' own names cannot."
            )
    return file


def _targets(parts: Sequence[nn.Module], idle: Sequence[set[str]], lora: Lora) -> list[list[str]]:
    targets, matched, every = lora.targets or _ATTENTION, set(), []
    for part, unread in zip(parts, idle, strict=True):
        layers = [n for n in plain_layers(part) if n not in unread and any(portable in n for portable in _PORTABLE)]
        chosen = {name: target for name in layers for target in targets if f".{name}".endswith(f".{target}")}
        matched |= set(chosen.values())
        if any(".self_attn." in name for name in chosen) and not any(name.endswith(".out_proj") for name in chosen):
            raise SnugpackError(
                "model.lora.targets: add out_proj. Without it, diffusers skips q_proj, k_proj and v_proj when it loads."
            )
        every.append(list(chosen))
    unknown = [target for target in lora.targets or () if target not in matched]
    if unknown:
        raise SnugpackError(
            f"model.lora.targets: no layer in the attention, residual or text blocks is called {unknown[0]}. "
            f"The default is {','.join(_ATTENTION)}."
        )
    return every


def _go_on(parts: Sequence[nn.Module], idle: Sequence[set[str]], lora: Lora) -> None:
    """Each layer keeps the rank and the alpha that it has in the file."""
    file = open_lora(str(lora.weights))
    tensors, places = file.read(file.shapes), layers_by_name(parts)
    found: list[dict[str, tuple[Tensor, Tensor, float]]] = [{} for _ in parts]
    for stored in dict.fromkeys(key.partition(".")[0] for key in tensors):
        down, up = tensors[f"{stored}.{_DOWN}"], tensors[f"{stored}.{_UP}"]
        at, name = places.get(stored, (0, ""))
        if not name or not _fits(down, up, parts[at].get_parameter(f"{name}.weight")):
            raise SnugpackError(
                f"{file.named} was trained on a model of another family: this one has no layer {stored} of its shape. "
                "Set model.name to the checkpoint that it was trained on."
            )
        alpha = float(tensors.get(f"{stored}.{_ALPHA}", 0)) or float(len(down))
        for key, asked, own in ("rank", lora.rank or None, len(down)), ("alpha", lora.alpha, alpha):
            if asked is not None and abs(asked - own) > 1e-6 * own:
                raise SnugpackError(
                    f"{file.named} has {key} {own:g}, which it keeps, but model.lora.{key}={asked:g}. Set that key to "
                    f"{'0' if key == 'rank' else 'null'} or leave it out."
                )
        found[at][name] = down, up, alpha
    in_use = [layers.keys() - unread for layers, unread in zip(found, idle, strict=True)]
    if lora.targets and list(map(set, _targets(parts, idle, lora))) != in_use:
        raise SnugpackError(
            f"{file.named} keeps the layers that it has. Remove model.lora.targets, which names others."
        )
    for part, layers, trained in zip(parts, found, in_use, strict=True):
        if layers:
            inject_adapter_in_model(LoraConfig(r=1, target_modules=list(layers)), part)
        for name, (down, up, alpha) in layers.items():
            _fill(part.get_submodule(name), down, up, alpha, trained=name in trained)


def _fits(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    """Some programs hold as a 1x1 convolution what others hold as a linear layer."""
    return (
        min(down.ndim, up.ndim) > 1
        and len(down) > 0
        and (down.shape[1], down[0].numel()) == (weight.shape[1], weight[0].numel())
        and up.flatten(1).shape == (len(weight), len(down))
    )


def _fill(layer: Any, down: Tensor, up: Tensor, alpha: float, *, trained: bool) -> None:
    rank, first, second = len(down), layer.lora_A["default"], layer.lora_B["default"]
    first.weight = nn.Parameter(down.float().reshape(rank, *first.weight.shape[1:]).clone(), trained)
    second.weight = nn.Parameter(up.float().reshape(-1, rank, *second.weight.shape[2:]).clone(), trained)
    layer.r["default"], layer.lora_alpha["default"], layer.scaling["default"] = rank, alpha, alpha / rank


def _last_layers(encoder: Any, count: int) -> set[str]:
    depth = encoder.config.num_hidden_layers
    return {
        name for name in plain_layers(encoder) if any(f"layers.{at}." in name for at in range(depth - count, depth))
    }

"""Which layers a new LoRA adapts."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.errors import SnugpackError, first_line, nearest
from snugpack.models.multimodal import in_towers, language_model, towers
from snugpack.notices import say_once
from snugpack.private.models import check_lora_target
from snugpack.settings.model import Lora

TIED_WARNING = "Model has `tie_word_embeddings=True`"  # PEFT warns of its own merge, and ours unties what differs
_HALVES, _FUSED = ("gate_proj", "up_proj"), "gate_up_proj"


def add_lora(model: Any, lora: Lora, *, frozen: list[str] | None = None, **options: Any) -> Any:
    """``frozen`` are towers, by default all. ``options`` go to PEFT. A model that already has an adapter keeps it."""
    if not lora.rank or hasattr(model, "peft_config"):
        return model
    from peft import LoraConfig, get_peft_model

    options.setdefault("task_type", "CAUSAL_LM" if model.can_generate() else None)
    alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
    frozen = towers(model) if frozen is None else frozen
    layers = {name: layer for name, layer in model.named_modules() if not in_towers(name, frozen)}
    experts = _fused_experts(layers)
    text = model.get_submodule(language_model(model)) if frozen else model
    unfit = [name for name, layer in layers.items() if not _takes_lora(text, name, layer)]
    if lora.targets and lora.targets != ["all-linear"]:
        options |= _named_targets(lora, alpha, list(layers), experts, unfit)
    else:
        options["target_modules"] = "all-linear"
        if unfit:
            say_once(f"PEFT cannot adapt {_kinds(unfit)} in this model, so those layers stay frozen.")
    if lora.modules_to_save:
        _check_whole_layers(lora.modules_to_save, layers)
        options["modules_to_save"] = [*dict.fromkeys([*options.get("modules_to_save", ()), *lora.modules_to_save])]
    options |= {"lora_dropout": lora.dropout or 0.0, "use_rslora": lora.use_rslora, "use_dora": lora.use_dora}
    config = LoraConfig(r=lora.rank, lora_alpha=alpha, exclude_modules=exclusion(frozen, unfit), **options)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", TIED_WARNING)
            adapted = get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        reason = first_line(error)
        if "ParamWrapper" in reason:
            reason = "fused experts take neither dropout nor DoRA. Name the other layers in model.lora.targets."
        raise SnugpackError(f"model.lora: {reason}") from None
    left = [name for name in experts if name not in adapted.targeted_parameter_names]
    if left:
        stacked = [name for name in left if len(_shape(experts[name])) == 3]
        advice = f" To adapt them, name {_kinds(stacked)} in model.lora.targets, beside the other layers."
        say_once(f"The fused experts ({_kinds(left)}) get no adapter and stay frozen.{advice if stacked else ''}")
    return adapted


def exclusion(branches: list[str], layers: Iterable[str] = ()) -> str | None:
    """PEFT's ``exclude_modules``. It is saved with the adapter, whose ``q_proj`` would otherwise match in a tower."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in branches] + [rf"(.*\.)?{re.escape(name)}" for name in layers]
    return "|".join(patterns) or None


def _named_targets(
    lora: Lora, alpha: float, layers: list[str], experts: dict[str, Tensor], unfit: list[str]
) -> dict[str, Any]:
    """A name that no layer has may mean fused experts, which PEFT reaches as parameters."""
    targets = lora.targets or []
    stacked = [name for name, weight in experts.items() if len(_shape(weight)) == 3]
    modules, parameters, doubled = [], set(), set()
    for target in targets:
        stem, dot, leaf = target.rpartition(".")
        matches = _matching(target, layers)
        if matches:
            if set(matches) <= set(unfit):
                raise SnugpackError(f"model.lora.targets: PEFT cannot adapt {target} in this model. Remove it.")
            modules.append(target)
        elif matches := _matching(target, stacked):
            parameters.update(matches)
        elif leaf in _HALVES and (matches := _matching(stem + dot + _FUSED, stacked)):
            if not all(stem + dot + half in targets for half in _HALVES):
                raise SnugpackError(f"model.lora.targets: the experts fuse {' and '.join(_HALVES)}. Name both.")
            doubled.update(matches)
        else:
            hint = nearest(target, {name.rpartition(".")[2] for name in (*layers, *stacked)})
            raise SnugpackError(f"model.lora.targets: the language model has no layer called {target}.{hint}")
    # Two layers in one tensor get the rank of both, at the same scale, as in PEFT's own conversion.
    return {
        "target_modules": modules,
        "target_parameters": sorted(parameters | doubled) or None,
        "rank_pattern": dict.fromkeys(sorted(doubled), 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(sorted(doubled), 2 * alpha),
    }


def _check_whole_layers(names: list[str], layers: dict[str, nn.Module]) -> None:
    """PEFT passes over a name that matches nothing. It matches any ending, so norm also means input_layernorm."""
    for name in names:
        weights = [weight for own, layer in layers.items() if own.endswith(name) for weight in layer.parameters()]
        if not weights:
            hint = nearest(name, {own.rpartition(".")[2] for own in layers})
            raise SnugpackError(f"model.lora.modules_to_save: no layer with weights is called {name}.{hint}")
        if not all(weight.is_floating_point() for weight in weights):
            raise SnugpackError(f"model.lora.modules_to_save: {name} is quantised. Make it one of the targets instead.")


def _takes_lora(model: Any, name: str, layer: nn.Module) -> bool:
    """False for a linear layer that PEFT refuses, or that is no plain product, such as a router."""
    if not isinstance(layer, nn.Linear):
        return True
    try:
        check_lora_target(model, name.rpartition(".")[2])
        if not type(layer).forward.__module__.startswith("transformers.models."):
            return True
        weights = {key: torch.empty(_shape(one), device="meta") for key, one in layer.named_parameters()}
        weights |= {key: one.to("meta") for key, one in layer.named_buffers()}
        output = torch.func.functional_call(layer, weights, torch.empty(1, layer.in_features, device="meta"))
    except (ValueError, RuntimeError, TypeError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, layer.out_features)


def _fused_experts(layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": weight
        for name, layer in layers.items()
        if name.endswith(".experts") or ("Expert" in type(layer).__name__ and not name.endswith("norm"))
        for key, weight in layer.named_parameters(recurse=False)
        if len(_shape(weight)) > 1 and "bias" not in key
    }


def _shape(weight: Tensor) -> tuple[int, ...]:
    return getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 leaves an empty tensor in a weight's place


def _matching(target: str, names: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _kinds(names: list[str]) -> str:
    return ",".join(dict.fromkeys(".".join(name.split(".")[-2:]) for name in names))

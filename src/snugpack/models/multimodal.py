"""The class that holds all of a multimodal checkpoint, and the towers in it that text never reaches."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, PreTrainedModel


def is_multimodal(config: Any) -> bool:
    """Whether there is a multimodal class that takes text alone, and the checkpoint was not saved without it."""
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    text_class = text_only_class(config)
    if text_class and text_class.__name__ in (config.architectures or ()):
        return False
    inputs = inspect.signature(MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].forward).parameters
    needed = {name for name, one in inputs.items() if one.default is one.empty and one.kind != one.VAR_KEYWORD}
    return "input_ids" in inputs and needed <= {"self", "input_ids"}


def text_only_class(config: Any) -> Any:
    """What ``AutoModelForCausalLM`` gives for a multimodal configuration, if that is another class."""
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal if whole and causal is not whole else None


def language_model(model: Any) -> str:
    """The name of the innermost transformers model that holds the token embeddings."""
    embeddings = model.get_input_embeddings()
    parts = ((name, part) for name, part in model.named_modules() if isinstance(part, PreTrainedModel))
    return max((name for name, part in parts if embeddings in part.modules()), key=len)


def towers(model: Any) -> list[str]:
    """The names of the encoders for other inputs than text, and of the projections and layers that read them.

    They are found by structure: a trial call needs weights that are whole and on their device, which comes later.
    """
    if type(model) is not MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(model.config), None):
        return []
    text = model.get_submodule(language_model(model))
    if text.config is not model.config:
        heads = [part for name, part in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
        crossing = [f"{language_model(model)}.layers.{n}" for n in getattr(text, "cross_attention_layers", ())]
        return [*_branches_without(model, [text, model.get_output_embeddings(), *heads]), *crossing]
    # The encoders are inside the language model, where only their configurations, or as in GIT names, set them apart.
    others = [getattr(model.config, name) for name in model.config.sub_configs if name != "text_config"]
    encoders = [part for part in model.modules() if any(getattr(part, "config", None) is one for one in others if one)]
    return [
        f"{language_model(model)}.{name}"
        for name, child in text.named_children()
        if any(part in encoders for part in child.modules()) or name.startswith(("visual_", "img_"))
    ]


def in_towers(name: str, names: Sequence[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{tower}." for tower in names))


def _branches_without(module: nn.Module, kept: list[nn.Module], prefix: str = "") -> Iterator[str]:
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if child in kept:
            continue
        if any(part in kept for part in child.modules()):
            yield from _branches_without(child, kept, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name

"""Find the parts of a stock model, and change one for the length of a call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel

from snugpack.attach.walk import modules_of
from snugpack.errors import SnugpackError
from snugpack.private.torch import uncompiled

OWN_CALL = ContextVar("snugpack_own_call", default=False)
"""Set while a pass or a probe calls the model, so that ``packed`` leaves those calls alone."""


def stock_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise SnugpackError(f"{type(model).__name__} is not a transformers model, and holds none.")


def called_model(model: nn.Module) -> nn.Module:
    """The outermost module that is not a wrapper for parallelism or compilation: the stock model, or PEFT's."""
    wrapped = uncompiled(model) or dict(model.named_children()).get("module")
    if isinstance(model, FullyShardedDataParallel):
        wrapped = model.module
    return model if wrapped is None else called_model(wrapped)


def without_data_parallel(model: nn.Module) -> nn.Module:
    """Return the module that DDP or ``DataParallel`` wraps. Calling it involves no other process."""
    inner = uncompiled(model) or model
    return inner.module if isinstance(inner, DistributedDataParallel | nn.DataParallel) else model


def configurations(model: nn.Module) -> list[PreTrainedConfig]:
    """Return each configuration that a part of the model reads, once."""
    held = [own["config"] for own in map(vars, modules_of(model)) if "config" in own]
    return list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())


def is_sharded(model: nn.Module) -> bool:
    kinds, sharding = set(map(type, modules_of(model))), (FSDPModule, FullyShardedDataParallel)
    return any(issubclass(kind, sharding) or hasattr(kind, "zero_optimization") for kind in kinds)


def find_backbone(model: PreTrainedModel) -> PreTrainedModel:
    """The part without the head. Trainers call it directly, and so do some models with the decoder inside it."""
    backbone = model.base_model
    if backbone is model and model.get_output_embeddings() is not None:
        backbone = next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)
    while len(children := list(backbone.children())) == 1 and isinstance(children[0], PreTrainedModel):
        if children[0].config is not backbone.config:  # a multimodal wrapper, which makes the masks
            break
        backbone = children[0]
    return backbone


def embedding_rows(model: nn.Module) -> int:
    """The size of the input vocabulary, also where PEFT has wrapped the embeddings."""
    layers = stock_model(model).get_input_embeddings().modules()
    return next(layer.num_embeddings for layer in layers if hasattr(layer, "num_embeddings"))


def device_of(model: nn.Module) -> torch.device:
    """Where inputs go. Weights that a sharding engine keeps on the CPU still compute on the process's own GPU."""
    device = next(stock_model(model).get_input_embeddings().parameters()).device
    offloaded = device.type == "cpu" and torch.distributed.is_initialized() and torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if offloaded else device


def padding_id(model: nn.Module) -> int:
    pad_id = getattr(stock_model(model).config.get_text_config(), "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < embedding_rows(model) else 0


def check_ids(ids: Any, size: int, name: str) -> None:
    """On a GPU an id out of range ends the process with an assertion that names nothing."""
    if ids.size and (ids.min() < 0 or ids.max() >= size):
        raise SnugpackError(f"Some {name} are outside the model's vocabulary of {size:,}. Is this its tokenizer?")


def refuse_unsupported(model: nn.Module) -> None:
    stock = stock_model(model)
    if getattr(stock.config, "is_encoder_decoder", False):
        raise SnugpackError(f"{type(stock).__name__} is an encoder-decoder, which snugpack does not train.")
    for adapter in getattr(called_model(model), "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise SnugpackError(
                f"{type(adapter).__name__} adds virtual tokens, which passes cannot hold. Use LoRA, or snugpack.packed."
            )


@contextmanager
def replaced(module: object, name: str, value: Any) -> Iterator[None]:
    """Swap a plain attribute. If that is ``forward``, hooks still run, so sharding engines gather weights as usual."""
    own = vars(module)
    had, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had:
            own[name] = before
        else:
            own.pop(name, None)


@contextmanager
def setting(variable: ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def outside_inference_mode() -> AbstractContextManager[object]:
    """A caller may be in inference mode, where nothing can go backward."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

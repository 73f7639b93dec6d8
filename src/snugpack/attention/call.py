"""Call a stock model on a pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PreTrainedModel

from snugpack.attention.hook import RUNS, attached, configs_of
from snugpack.attention.runs import Runs
from snugpack.errors import SnugpackError
from snugpack.plan.forest import Layout, Padded


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How one model takes passes, as found by the probe."""

    causal: bool = True
    obstacle: str | None = None  # why it cannot be packed
    first_position: int = 0
    varlen: bool = False

    def attached(self, model: nn.Module) -> AbstractContextManager[None]:
        return nullcontext() if self.obstacle else attached(configs_of(model.modules()))

    def inputs(self, layout: Layout, device: torch.device) -> dict[str, Any]:
        """The model's keyword arguments for a pass. A forest needs ``attached`` around the call."""
        tokens = send(layout.tokens, device)
        options = {"return_dict": True, "use_cache": False} if self.causal else {"return_dict": True}
        if isinstance(layout, Padded):
            mask = np.arange(layout.tokens.shape[1]) < layout.lengths[:, None]
            return {"input_ids": tokens, "attention_mask": send(mask.astype(np.int64), device), **options}
        return {
            "input_ids": tokens[None],
            # Runs keep samples apart. Given a mask, transformers does not try to, and shows each layer's bare rule.
            "attention_mask": torch.ones_like(tokens)[None],
            "position_ids": send(layout.positions + self.first_position, device)[None],
            RUNS: Runs(layout, causal=self.causal, varlen=self.varlen),
            **options,
        }


def send(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def stock_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise SnugpackError(f"{type(model).__name__} is not a transformers model, and holds none.")


def called_model(model: nn.Module) -> nn.Module:
    """The outermost module that is not a wrapper for parallelism or compilation: the stock model, or PEFT's."""
    wrapped = model._modules.get("_orig_mod") or model._modules.get("module")
    if isinstance(model, FullyShardedDataParallel):
        wrapped = model.module
    return model if wrapped is None else called_model(wrapped)


def embedding_rows(model: nn.Module) -> int:
    """The size of the input vocabulary, also where PEFT has wrapped the embeddings."""
    layers = stock_model(model).get_input_embeddings().modules()
    return next(layer.num_embeddings for layer in layers if hasattr(layer, "num_embeddings"))


def device_of(model: nn.Module) -> torch.device:
    """Where inputs go. Weights that a sharding engine keeps on the CPU still compute on the process's own GPU."""
    device = next(stock_model(model).get_input_embeddings().parameters()).device
    offloaded = device.type == "cpu" and torch.distributed.is_initialized() and torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if offloaded else device


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Swap what a module computes. Its hooks still run, so sharding engines gather its weights as usual."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


@contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients or compilation. Modes and random state are as before afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, mode in modes:
            module.training = mode

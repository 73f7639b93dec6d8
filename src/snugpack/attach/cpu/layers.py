"""Find the stock layers that ``functions`` can stand in for, and swap them for the length of a pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import isfunction
from sys import modules
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from snugpack.attach.cpu.functions import Linear, RmsNorm, Rotary
from snugpack.attach.hooks import ALL_KINDS, user_hooks
from snugpack.attach.model import device_of, replaced, stock_model
from snugpack.private.torch import has_hooks, is_compiled

_ROTARY = "apply_rotary_pos_emb"


@contextmanager
def cpu_kernels(model: nn.Module) -> Iterator[None]:
    """Swap the layers within the block. A checkpointed layer has to go backward inside it too.

    Whatever is not float32, has been given another ``forward`` or is compiled stays stock.
    """
    with ExitStack() as stack:
        layers = list(model.modules())
        if device_of(model).type == "cpu" and not any(map(is_compiled, layers)):
            head = stock_model(model).get_output_embeddings()
            swaps = [(layer, _stand_in(layer)) for layer in layers if layer is not head]
            for layer, forward in swaps:
                if forward is not None:
                    stack.enter_context(replaced(layer, "forward", partial(forward, layer)))
            for file in {modules.get(type(layer).__module__) for layer in layers}:
                if all(
                    _is_llamas(getattr(file, name, None), getattr(llama, name)) for name in (_ROTARY, "rotate_half")
                ):
                    stack.enter_context(replaced(file, _ROTARY, partial(_rotary, getattr(file, _ROTARY), get_ident())))
        yield


def _stand_in(layer: nn.Module) -> Callable[..., Tensor] | None:
    forward = type(layer).forward
    if "forward" in vars(layer):
        return None
    if forward is nn.Linear.forward:
        return _linear
    if _is_llamas(forward, llama.LlamaRMSNorm.forward):
        return _norm
    if _is_llamas(forward, llama.LlamaMLP.forward):
        silu, down = layer.act_fn, layer.down_proj
        usual = type(silu) in (SiLUActivation, nn.SiLU) and type(down) is nn.Linear
        return _mlp if usual and _is_bare(silu) and _is_bare(down) else None
    return None


def _is_llamas(function: Any, llamas: Any) -> bool:
    """Most models' files hold copies of Llama's functions. Equal instructions are surer than a name or a trial."""
    instructions = _instructions(function)
    return instructions is not None and instructions == _instructions(llamas)


def _instructions(function: Any) -> tuple | None:
    """Return ``None`` for a function that someone has patched in."""
    if isinstance(function, nn.Module):  # where the hub's kernels are installed, they wrap it in one
        cells = getattr(function.forward, "__closure__", None) or ()
        function = next((cell.cell_contents for cell in cells if isfunction(cell.cell_contents)), None)
    if not isfunction(function) or not function.__globals__.get("__name__", "").startswith("transformers.models."):
        return None
    code = function.__code__
    constants = [one for one in code.co_consts if not isinstance(one, str)]
    return code.co_code, code.co_names, constants, function.__defaults__


def _is_bare(layer: Any) -> bool:
    """Whether nobody would miss its call."""
    return not has_hooks(layer) and not user_hooks([], *ALL_KINDS) and "forward" not in vars(layer)


def _plain(*tensors: Tensor | None) -> bool:
    return all(
        one is None
        or (type(one) in (Tensor, nn.Parameter) and one.dtype == torch.float32 and one.is_cpu and one.numel())
        for one in tensors
    )


def _linear(layer: Any, input: Tensor, gate: Tensor | None = None) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not _plain(input, gate, weight, bias) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input if gate is None else nn.functional.silu(gate) * input, weight, bias)
    x, gate = (one if one is None else one.reshape(-1, one.shape[-1]) for one in (input, gate))
    return Linear.apply(x, gate, weight, bias).view(*input.shape[:-1], -1)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    gate = layer.gate_proj(x)
    return _linear(layer.down_proj, layer.up_proj(x), gate)


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    if not _plain(hidden_states, layer.weight) or layer.weight.shape != hidden_states.shape[-1:]:
        return type(layer).forward(layer, hidden_states)
    return RmsNorm.apply(hidden_states, layer.weight, layer.variance_epsilon)


def _rotary(
    stock: Callable[..., Any], thread: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """It stands in a model's file, which other threads may be using for other models."""
    usual = not (args or kwargs or cos.requires_grad or sin.requires_grad) and cos.ndim == 3 and q.ndim == k.ndim == 4
    if not usual or get_ident() != thread or not _plain(q, k, cos, sin) or q.shape[-1] % 2 or len(cos) > len(q):
        return stock(q, k, cos, sin, *args, **kwargs)
    return tuple(Rotary.apply(x, cos[:, None], sin[:, None]) for x in (q, k))

"""Private parts of PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules import module as module_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

T = TypeVar("T")
HookKind = Literal["forward_pre", "forward", "backward_pre", "backward"]

_OPERATORS = {
    # Variable-length attention with grouped key heads, and on older cards.
    "flash": ("aten", "_flash_attention_forward"),
    "flash backward": ("aten", "_flash_attention_backward"),
    "efficient": ("aten", "_efficient_attention_forward"),
    "efficient backward": ("aten", "_efficient_attention_backward"),
    # Attention on a CPU whose backward needs neither the gathered keys nor a second forward.
    "cpu flash": ("aten", "_scaled_dot_product_flash_attention_for_cpu"),
    "cpu flash backward": ("aten", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    "onednn linear": ("mkldnn", "_linear_pointwise"),
}


def operator(name: str) -> Callable[..., Any]:
    """Look the operator up when it is called for, since a build may lack it."""
    namespace, private_name = _OPERATORS[name]
    return getattr(getattr(torch.ops, namespace), private_name)


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def module_hooks(module: nn.Module, kind: HookKind) -> list[Callable[..., Any]]:
    tables = {
        "forward_pre": module._forward_pre_hooks,
        "forward": module._forward_hooks,
        "backward_pre": module._backward_pre_hooks,
        "backward": module._backward_hooks,
    }
    return list(tables[kind].values())


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def global_hooks(kind: HookKind) -> list[Callable[..., Any]]:
    """Return the hooks that run for every module."""
    tables = {
        "forward_pre": module_file._global_forward_pre_hooks,
        "forward": module_file._global_forward_hooks,
        "backward_pre": module_file._global_backward_pre_hooks,
        "backward": module_file._global_backward_hooks,
    }
    return list(tables[kind].values())


def gradient_hook_tables(weight: Tensor) -> list[dict[Any, Callable[..., Any]]]:
    """Return the live tables of the hooks that run before and after a weight's gradient is accumulated."""
    return [table for table in (weight._backward_hooks, weight._post_accumulate_grad_hooks) if table]


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of a module's own buffers, with those that are ``None``."""
    return module._buffers


def child_table(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def weight_table(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def write_count(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return tensor._version


def uncompiled(module: nn.Module) -> nn.Module | None:
    """Return the module inside what ``torch.compile`` has returned."""
    return dict(module.named_children()).get("_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    """Whether the module, its call or its ``forward`` has been through ``torch.compile``."""
    if uncompiled(module) is not None or module._compiled_call_impl is not None:
        return True
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def as_one_call(wrapper: DistributedDataParallel, work: Callable[[], T]) -> T:
    """Do ``work``, which may call the wrapped module any number of times, as one call of the wrapper."""
    wrapper._pre_forward(None)
    return wrapper._post_forward(work())


def active_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward is running."""
    return DistributedDataParallel._get_active_ddp_module()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_accumulates() -> bool:
    """Whether the running backward adds to every ``.grad``. ``autograd.grad`` and ``backward(inputs=...)`` do not."""
    return torch.autograd._is_checkpoint_valid()


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def packing_hook() -> Callable[..., Any] | None:
    """Return the function that is given every tensor which is saved for backward, as in offloading."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def has_accumulator_hooks(weight: Tensor) -> bool:
    """Whether a Python hook is on the node that adds to a weight's ``.grad``. Only a handle shows a node's hooks."""
    node = get_gradient_edge(weight).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))

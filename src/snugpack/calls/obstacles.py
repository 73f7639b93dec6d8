"""Why a call's gradient cannot wait for the rest of its step, or its prefixes be kept. Each returns the reason."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugpack.attach.checkpointing import checkpoint_functions, may_reenter, without_reentering
from snugpack.attach.hooks import user_hooks
from snugpack.attach.model import is_sharded
from snugpack.attach.walk import changed_modules, weights_of
from snugpack.calls.state import versions
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.hybrid import HybridLayout
from snugpack.private.torch import (
    active_ddp,
    gradient_hook_tables,
    has_accumulator_hooks,
    is_in_backward,
    packing_hook,
    tree_leaves,
)
from snugpack.probe import Capabilities
from snugpack.probe.keeping import SHARDED

CHANGING_HOOK = "a hook changes what a layer gets or gives, and may do so differently in each call"


def of_model(backbone: nn.Module, *, graph: bool) -> str | None:
    """Look at what holds for a whole step. With ``graph``, the calls may go backward."""
    weights = weights_of(backbone)
    if is_sharded(backbone) or any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in weights):
        return SHARDED
    if user_hooks([], "forward_pre", "forward"):
        return "a hook runs for every module"
    if not graph:
        return None
    ddp = active_ddp()
    if torch.distributed.is_initialized() and (ddp is None or ddp.static_graph):
        return "with several processes, a gradient can wait only in calls through DDP without static_graph"
    if any(gradient_hook_tables(one) or has_accumulator_hooks(one) for one in weights if one.requires_grad):
        return "hooks on its weights expect each micro-batch's whole gradient"
    with without_reentering(backbone):
        return (
            "its layers are checkpointed in a way of their own"
            if any(map(may_reenter, checkpoint_functions(backbone)))
            else None
        )


def of_call(call: PaddedCall) -> str | None:
    if call.pictures is not None:
        return "its calls hold pictures"
    if call.embeddings is not None:
        return "its calls give embeddings, not ids"
    saver = getattr(packing_hook(), "__module__", "")
    if not all(isinstance(weight, nn.Parameter) for weight in weights_of(call.backbone)):
        return "it is called with weights that are not its own"
    if is_in_backward():
        return "it is called during a backward"
    if saver.startswith("torch.utils.checkpoint"):
        return "its whole call is checkpointed"
    if saver.startswith("trl"):
        return "activation offloading takes each micro-batch's graph to end with it"
    return None


def of_rows(found: Capabilities, call: PaddedCall, width: int) -> str | None:
    """Look at why a call's rows cannot hang from a kept prefix. The step's widest call has ``width`` cells a row."""
    if call.is_noisy:
        return "NEFTune gives each row noise of its own"
    layout = found.call_layout
    if isinstance(layout, HybridLayout) and not layout.leaves_out_padding(call):
        return "its convolutions or scans read the padding before a row's tokens"
    positions = call.columns["position_ids"].max() + 1 if "position_ids" in call.columns else 0
    return found.call_keeping.obstacle_for(max(width, call.mask.shape[1], positions))


def hooked_layers(backbone: nn.Module) -> list[nn.Module]:
    """Return the modules inside a backbone whose calls a user's hook sees."""
    inner = [module for module in changed_modules(backbone) if module is not backbone]
    return [module for module in inner if user_hooks([module], "forward_pre", "forward")]


@contextmanager
def changes_by_hooks(layers: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    """Yield a list that collects the layers whose hooks do more than look."""
    changed: list[nn.Module] = []
    before: list[tuple[list[Tensor], object]] = []

    def note(layer: nn.Module, *values: Any) -> None:
        tensors = _tensors(values)
        before.append((tensors, versions(tensors)))

    def compare(layer: nn.Module, *values: Any) -> None:
        if versions(_tensors(values)) != before.pop()[1]:
            changed.append(layer)

    with ExitStack() as hooks:
        for layer in layers:
            for register in layer.register_forward_pre_hook, layer.register_forward_hook:
                hooks.enter_context(register(note, prepend=True, with_kwargs=True))
                hooks.enter_context(register(compare, with_kwargs=True))
        yield changed


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]

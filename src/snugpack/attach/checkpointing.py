"""Switch a stock model's gradient checkpointing for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from snugpack.attach.model import replaced
from snugpack.attach.walk import modules_of
from snugpack.private.models import CHECKPOINT_FUNCTION, supports_checkpointing

_FLAG = "gradient_checkpointing"  # transformers and diffusers both keep it on each module that reads it
_FUNCTIONS = (CHECKPOINT_FUNCTION, "checkpoint_fn")  # the second is that of PyTorch's CheckpointWrapper


def is_checkpointing(model: nn.Module) -> bool:
    return any(getattr(module, _FLAG, False) is True for module in modules_of(model))


def can_checkpoint(model: nn.Module) -> bool:
    return is_checkpointing(model) or bool(_supporting(model))


@contextmanager
def checkpointing(model: nn.Module, on: bool | None) -> Iterator[None]:
    """``None`` changes nothing. A model that already checkpoints keeps its own way of doing so."""
    with ExitStack() as stack:
        if on and not is_checkpointing(model):
            for module in _supporting(model):
                stack.enter_context(replaced(module, _FLAG, True))
                function = partial(checkpoint, use_reentrant=False)
                stack.enter_context(replaced(module, CHECKPOINT_FUNCTION, function))
        elif on is False:
            for module in modules_of(model):
                if vars(module).get(_FLAG) is True:
                    stack.enter_context(replaced(module, _FLAG, False))
        yield


def checkpoint_attributes(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each layer that holds a function to checkpoint itself with, and the name of that attribute."""
    holders = [module for module in modules_of(model) if not vars(module).keys().isdisjoint(_FUNCTIONS)]
    return [(module, name) for module in holders for name in _FUNCTIONS if callable(vars(module).get(name))]


def checkpoint_functions(model: nn.Module) -> list[Callable[..., Any]]:
    """Return the functions of the layers that are checkpointed at the moment."""
    held = checkpoint_attributes(model)
    return [vars(module)[name] for module, name in held if module.training and getattr(module, _FLAG, True)]


def may_reenter(function: Callable[..., Any]) -> bool:
    """Whether a checkpoint function may run its layer without a graph, and again in a backward of its own."""
    return getattr(function, "keywords", {}).get("use_reentrant") is not False


@contextmanager
def without_reentering(model: nn.Module) -> Iterator[None]:
    """Have layers that use PyTorch's reentrant checkpointing use the other kind, which gives the same gradient."""
    with ExitStack() as stack:
        for module, name in checkpoint_attributes(model):
            function = vars(module)[name]
            if getattr(function, "func", None) is checkpoint and may_reenter(function):
                stack.enter_context(replaced(module, name, partial(function, use_reentrant=False)))
        yield


def _supporting(model: nn.Module) -> set[nn.Module]:
    """Flags are read from the class or the object itself, since PEFT's wrappers pass on their model's."""
    roots = (root for root in modules_of(model) if supports_checkpointing(type(root)))
    return {one for root in roots for one in root.modules() if _FLAG in vars(one) or hasattr(type(one), _FLAG)}

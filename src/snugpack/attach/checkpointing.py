"""Switch a stock model's gradient checkpointing for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from snugpack.attach.model import replaced

_FLAG = "gradient_checkpointing"  # transformers and diffusers both keep it on each module that reads it


def is_checkpointing(model: nn.Module) -> bool:
    return any(getattr(module, _FLAG, False) is True for module in model.modules())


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
                stack.enter_context(replaced(module, "_gradient_checkpointing_func", function))
        elif on is False:
            for module in model.modules():
                if vars(module).get(_FLAG) is True:
                    stack.enter_context(replaced(module, _FLAG, False))
        yield


def _supporting(model: nn.Module) -> set[nn.Module]:
    """Flags are read from the class or the object itself, since PEFT's wrappers pass on their model's."""
    names = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
    roots = (root for root in model.modules() if any(getattr(type(root), name, False) for name in names))
    return {one for root in roots for one in root.modules() if _FLAG in vars(one) or hasattr(type(one), _FLAG)}

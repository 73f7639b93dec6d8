"""Make a stock model compute a certain batch, for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from snugpack.attach.checkpointing import checkpoint_attributes
from snugpack.attach.model import OWN_CALL, replaced, setting
from snugpack.devices import without_cudnn_attention

Attachment = Callable[[nn.Module], AbstractContextManager[object]]
"""Makes a model, or any one of its layers, compute a certain batch."""


@contextmanager
def attached(model: nn.Module, attachment: Attachment, *, backward_later: bool = False) -> Iterator[None]:
    """With ``backward_later``, a checkpointed layer attaches itself again when it is recomputed after the block."""
    with ExitStack() as stack:
        if backward_later and torch.is_grad_enabled():
            for module, name in checkpoint_attributes(model):
                bound = partial(_checkpoint, vars(module)[name], partial(attachment, module))
                stack.enter_context(replaced(module, name, bound))
        stack.enter_context(setting(OWN_CALL, True))
        stack.enter_context(without_cudnn_attention())
        stack.enter_context(attachment(model))
        yield


def _checkpoint(checkpoint: Callable, attach: Callable, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    def bound(*args: Any, **kwargs: Any) -> Any:
        with without_cudnn_attention(), attach():
            return function(*args, **kwargs)

    return checkpoint(bound, *args, **kwargs)

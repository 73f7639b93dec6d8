"""``torch_compile`` for passes, whose length differs every time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from snugpack.attach.model import replaced
from snugpack.private.models import repeated_layer_names


@contextmanager
def compiled_layers(model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Compile the repeated layers for any length, where Accelerate would compile the whole model.

    Attention over runs and the head stay outside the graphs.
    """
    plugin = accelerator.state.dynamo_plugin  # shared by the whole process, so it is put back
    with ExitStack() as stack:
        if plugin.backend != DynamoBackend.NO:
            options = {
                "backend": plugin.backend.value.lower(),
                "mode": None if plugin.mode == "default" else plugin.mode,
            }
            stack.callback(setattr, plugin, "backend", plugin.backend)
            plugin.backend = DynamoBackend.NO
            kinds = {name for module in model.modules() for name in repeated_layer_names(module)}
            for layer in model.modules():
                if type(layer).__name__ in kinds:
                    compiled = torch.compile(layer.forward, dynamic=True, **options)
                    stack.enter_context(replaced(layer, "forward", compiled))
        yield

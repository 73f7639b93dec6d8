"""``torch_compile`` for passes, whose length differs every time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from snugpack.attention.call import replaced_forward


def take_over_compilation(accelerator: Accelerator) -> dict[str, Any] | None:
    """Stop Accelerate from compiling the whole model, and return the options that it would have used."""
    plugin = accelerator.state.dynamo_plugin
    if plugin.backend == DynamoBackend.NO:
        return None
    options = {"backend": plugin.backend.value.lower(), "mode": None if plugin.mode == "default" else plugin.mode}
    plugin.backend = DynamoBackend.NO
    return options


@contextmanager
def compiled_layers(model: nn.Module, options: dict[str, Any] | None) -> Iterator[None]:
    """Compile the repeated layers for any length. Attention over runs and the head stay outside the graphs."""
    with ExitStack() as stack:
        if options is not None:
            kinds = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
            for layer in model.modules():
                if type(layer).__name__ in kinds:
                    stack.enter_context(replaced_forward(layer, torch.compile(layer.forward, dynamic=True, **options)))
        yield

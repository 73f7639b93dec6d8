"""Whether a model draws random numbers in its forward, and how to stop it from doing so."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from snugpack.attach.model import replaced
from snugpack.attach.trial import without_repacking
from snugpack.attach.walk import modules_of

_LAYERS = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout | nn.FeatureAlphaDropout


def has_dropout(model: nn.Module) -> bool:
    """Dropped paths, dropped layers and a router's jitter count too."""
    training = [module for module in modules_of(model) if module.training]
    if any(module.p for module in training if isinstance(module, _LAYERS)):
        return True
    return any(_rates(module, "drop", "jitter") for module in training if float in map(type, vars(module).values()))


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Flags are set directly, since a layer's ``train()`` may switch kernels or merge weights.

    Layers that checkpoint stay in training mode, without which they would not, so their own rates are zeroed.
    """
    with ExitStack() as stack:
        stack.enter_context(without_repacking(model))
        for module in modules_of(model):
            if not isinstance(module, GradientCheckpointingLayer):
                stack.enter_context(replaced(module, "training", False))
            else:
                for name in _rates(module, "dropout"):
                    stack.enter_context(replaced(module, name, 0.0))
        yield


def _rates(module: nn.Module, *words: str) -> list[str]:
    """Return the names of the module's own rates that are above 0 and hold one of these words."""
    names = (name for name, rate in vars(module).items() if type(rate) is float and rate > 0)
    return [name for name in names if any(word in name for word in words)]

"""The same training run, faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugpack.errors import SnugpackError as SnugpackError
    from snugpack.settings.packing import Packing as Packing
    from snugpack.step import backward as backward
    from snugpack.step import logprobs as logprobs
    from snugpack.trainer import Trainer as Trainer

# Names load on first use, so that `snugpack --help` and the planners do not wait for torch.
_HOMES = {
    "Packing": "settings.packing",
    "SnugpackError": "errors",
    "Trainer": "trainer",
    "backward": "step",
    "logprobs": "step",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugpack' has no attribute {name!r}")
    return getattr(import_module(f"snugpack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

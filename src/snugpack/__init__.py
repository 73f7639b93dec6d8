"""The same training run, faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugpack import trl as trl
    from snugpack.calls import packed as packed
    from snugpack.calls import step as step
    from snugpack.data.sampler import SuperbatchSampler as SuperbatchSampler
    from snugpack.errors import SnugpackError as SnugpackError
    from snugpack.own_loop import backward as backward
    from snugpack.own_loop import logprobs as logprobs
    from snugpack.plan.packs import pack as pack
    from snugpack.plan.superbatches import superbatches as superbatches
    from snugpack.settings.packing import Packing as Packing
    from snugpack.trainer import Trainer as Trainer

# Names load on first use, so that `snugpack --help` and the planners do not wait for torch.
_HOMES = {
    "Packing": "settings.packing",
    "SnugpackError": "errors",
    "SuperbatchSampler": "data.sampler",
    "Trainer": "trainer",
    "backward": "own_loop",
    "logprobs": "own_loop",
    "pack": "plan.packs",
    "packed": "calls",
    "step": "calls",
    "superbatches": "plan.superbatches",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "trl":
        return import_module("snugpack.trl")
    if name not in _HOMES:
        raise AttributeError(f"module 'snugpack' has no attribute {name!r}")
    return getattr(import_module(f"snugpack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)

"""HD-Gist: compress the documentation of tools into a few cached tokens, and write calls from those alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugpack.gist.inference.calls import Call as Call
    from snugpack.gist.inference.model import GistModel as GistModel
    from snugpack.gist.inference.store import Gists as Gists

# Names load on first use, so that converting SGD does not wait for torch.
_HOMES = {"Call": "inference.calls", "GistModel": "inference.model", "Gists": "inference.store"}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugpack.gist' has no attribute {name!r}")
    return getattr(import_module(f"snugpack.gist.{_HOMES[name]}"), name)

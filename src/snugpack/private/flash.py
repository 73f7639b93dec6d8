"""FlashAttention 3 and 4, below their public functions, which would keep gathered keys for backward.

PyTorch reaches them in the same way, but can only put them in its own kernel's place for the whole process.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from snugpack.errors import first_line

_PLACES = {  # the module where it is installed, and its repository and module on the hub
    3: ("flash_attn_interface", "kernels-community/flash-attn3", "_ops"),
    4: ("flash_attn.cute.interface", "kernels-community/flash-attn4", "interface"),
}

BROKEN: dict[int, str] = {}
"""For a version that is installed and does not load, the error."""


class Functions(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


@cache
def flash_functions(version: int) -> Functions | None:
    """Return the installed ones; or else those of the hub, if transformers may fetch kernels there."""
    for load in _installed, _from_hub:
        try:
            found = load(version)
            if version == 3:
                return Functions(found.fwd, found.bwd)
            return Functions(found._flash_attn_fwd, found._flash_attn_bwd)
        except Exception as error:  # a build for another PyTorch, like a hub out of reach, fails in any way
            is_absent = isinstance(error, ModuleNotFoundError) and _PLACES[version][0].startswith(str(error.name))
            if load is _installed and not is_absent:
                BROKEN[version] = first_line(error)
    return None


def _installed(version: int) -> Any:
    module = import_module(_PLACES[version][0])
    return torch.ops.flash_attn_3 if version == 3 else module


def _from_hub(version: int) -> Any:
    from transformers.integrations import hub_kernels

    if os.environ.get("USE_HUB_KERNELS", "YES").upper() not in ("1", "ON", "YES", "TRUE"):
        raise ImportError("USE_HUB_KERNELS forbids it")
    _, repository, inner = _PLACES[version]
    major = getattr(hub_kernels, "FLASH_ATTN_KERNEL_VERSIONS", {}).get(repository, 1)
    module = import_module(f"{hub_kernels.get_kernel(repository, version=major).__name__}.{inner}")
    return module.ops if version == 3 else module

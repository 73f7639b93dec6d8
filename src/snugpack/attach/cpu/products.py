"""Matrix products in float32, through oneDNN on a CPU where a trial shows that it beats PyTorch's usual library.

PyTorch's x86 builds use MKL, which leaves AVX-512 unused on AMD's processors. The two round differently, so the
trial's result is kept, and runs on one machine repeat each other.
"""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from snugpack.errors import SnugpackError
from snugpack.files import private_cache, read_json, replacing
from snugpack.notices import logger
from snugpack.private.torch import operator

CHOICES: dict[str, list[str]] = {}
"""For a machine, the products that go through oneDNN. A checkpoint carries this to the run that resumes it."""

_FORMAT = 1
_LEAST_ROWS, LEAST_WIDTH = 128, 128  # below these, making a kernel for the shape costs more than it gains
_GAIN = 1.15  # well outside the noise of the trial


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias`` for matrices, outside autograd."""
    if _uses_onednn("forward" if weight.is_contiguous() else "input", x, weight):
        return _onednn(x, weight, bias)
    return functional.linear(x, weight, bias)


def add_product(total: Tensor | None, grad: Tensor, x: Tensor) -> Tensor:
    """Add ``grad.T @ x``, a weight's gradient, to ``total`` in place."""
    if _uses_onednn("weight", grad, x):
        part = _onednn_weight(grad, x)
        return part if total is None else total.add_(part)
    if total is None:
        return grad.T @ x
    return torch.addmm(total, grad.T, x, out=total)


@contextmanager
def usual_products() -> Iterator[None]:
    """Within the block, all products go through PyTorch's usual library, as a stock trainer's do."""
    with patch.dict(CHOICES, {_machine(torch.get_num_threads()): []}):
        yield


def prefers_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and _choice())


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return operator("onednn linear")(x, weight, None if bias is None else bias.contiguous(), "none", [], "")


def _onednn_weight(grad: Tensor, x: Tensor) -> Tensor:
    """The first matrix has to be copied transposed. As a shuffle of one pixel's channels, that is vectorised."""
    pixel = grad.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return _onednn(functional.channel_shuffle(pixel, len(grad)).view(grad.T.shape), x.contiguous().T)


def _uses_onednn(kind: str, a: Tensor, b: Tensor) -> bool:
    if not (a.is_cpu and a.dtype == b.dtype == torch.float32 and (b.is_contiguous() or b.T.is_contiguous())):
        return False
    if len(a) < _LEAST_ROWS or min(a.shape[1], *b.shape) < LEAST_WIDTH or torch.is_autocast_enabled("cpu"):
        return False
    usable = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return usable and not torch.are_deterministic_algorithms_enabled() and kind in _choice()


def _choice() -> list[str]:
    machine = _machine(torch.get_num_threads())
    if machine not in CHOICES:
        CHOICES[machine] = _kept_or_tried(machine)
        if CHOICES[machine]:
            logger.debug("Matrix products go through oneDNN, which is faster on this processor.")
    return CHOICES[machine]


@cache
def _machine(threads: int) -> str:
    processor = getattr(torch.cpu, "get_capabilities", torch.backends.cpu.get_cpu_capability)()
    facts = _FORMAT, torch.__version__, platform.processor(), sorted(str(processor).split(", ")), threads
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _kept_or_tried(machine: str) -> list[str]:
    file = private_cache("products") / f"{machine}.json"
    with suppress(SnugpackError):
        kept = read_json(file)
        if isinstance(kept, list):
            return kept
    try:
        choice, steady = _trial()
    except (AttributeError, RuntimeError):  # this build's oneDNN lacks the operator
        return []
    if steady:
        with suppress(SnugpackError), replacing(file) as draft:
            draft.write_text(json.dumps(choice))
    return choice


def _trial() -> tuple[list[str], bool]:
    """The products that oneDNN does faster, with the same result; and whether the machine was quiet meanwhile."""
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((768, 640), (1152, 640), (768, 1152))
    )
    total = torch.zeros_like(weight)
    ways: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "forward": (lambda: x @ weight.T, lambda: _onednn(x, weight)),
        "input": (lambda: grad @ weight, lambda: _onednn(grad, weight.T)),
        "weight": (lambda: total.zero_().addmm_(grad.T, x), lambda: total.zero_().add_(_onednn_weight(grad, x))),
    }
    choice, steady = [], True
    for kind, (usual, other) in ways.items():
        same = torch.allclose(usual().clone(), other(), atol=1e-3)
        theirs, ours = map(sorted, zip(*((_seconds(usual), _seconds(other)) for _ in range(5)), strict=True))
        steady &= theirs[2] < 1.25 * theirs[0] and ours[2] < 1.25 * ours[0]
        if same and _GAIN * ours[0] < theirs[0]:
            choice.append(kind)
    return choice, steady


def _seconds(work: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start

"""Make a hybrid model's short convolutions and scans follow the branches of a forest.

transformers has no interface for those, but each model's file calls them through functions that kernels can replace.
While a mixer runs, these are swapped for ones that hand the same kernel the right tokens.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.attach.attachment import Attachment
from snugpack.attach.model import replaced
from snugpack.attach.selection import Selection
from snugpack.attach.walk import modules_of
from snugpack.attention.kept import Kept, Seen
from snugpack.attention.rule import Unpackable
from snugpack.attention.scan import Branches
from snugpack.plan.batches import Forest
from snugpack.private.torch import tree_flatten, tree_unflatten

_HANDLERS = {  # for each function, the method of _Follower that stands in for it
    "causal_conv1d_fn": "convolve",
    "torch_chunk_gated_delta_rule": "scan",
    "chunk_kimi_delta_attention": "scan",
    "mamba2_chunk_scan": "scan",
}
_SWAPPING = threading.RLock()  # a file's functions serve every model of its class


@dataclass(frozen=True)
class _Place:
    """One call of one of those functions, within a module's ``forward``."""

    module: nn.Module
    function: str
    turn: int


@dataclass(frozen=True)
class Mixers:
    """The modules that call those functions."""

    modules: frozenset[nn.Module] = frozenset()
    stride: int | None = None  # of a scan's blocks, unless it is to be chosen by cost

    def attachment(
        self, forest: Forest, selection: Selection | None = None, earlier: Sequence[Seen] = (), keep: Kept | None = None
    ) -> Attachment:
        """With a ``selection``, the model runs on padded rows, whose distinct tokens are those of the forest."""
        follower = _Follower(Branches(forest, self.stride, earlier, keep), selection)

        @contextmanager
        def attach(model: nn.Module) -> Iterator[None]:
            with ExitStack() as stack:
                for module in (module for module in modules_of(model) if module in self.modules):
                    stack.enter_context(replaced(module, "forward", _Swapping(module, follower)))
                yield

        return attach


def find_mixers(model: nn.Module, call: Callable[[], object]) -> frozenset[nn.Module]:
    """``call`` runs the stock model."""
    found: set[nn.Module] = set()

    def note(place: _Place, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        found.add(place.module)
        return kernel(*args, **kwargs)

    candidates = [module for module in modules_of(model) if _HANDLERS.keys() & vars(_file_of(module))]
    if candidates:
        with ExitStack() as stack:
            for module in candidates:
                stack.enter_context(replaced(module, "forward", _Swapping(module, note)))
            call()
    return frozenset(found)


def _file_of(module: nn.Module) -> Any:
    """Where its ``forward`` was written, even if a sharding engine has given it a subclass."""
    return inspect.getmodule(type(module).forward) or type(module)


class _Swapping:
    """A module's ``forward``, in which calls of its file's functions go to ``handler(place, function, ...)``."""

    def __init__(self, module: nn.Module, handler: Callable[..., Any]) -> None:
        self.module, self.file, self.handler = module, _file_of(module), handler
        # It is already swapped under a kept prefix, and when a checkpointed layer first runs.
        self.forward: Callable[..., Any] = (
            module.forward.forward if isinstance(module.forward, _Swapping) else module.forward
        )

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        turns = count()

        def handle(name: str, /, *args: Any, **kwargs: Any) -> Any:
            return self.handler(_Place(self.module, name, next(turns)), *args, **kwargs)

        with _SWAPPING, ExitStack() as stack:
            for name in _HANDLERS.keys() & vars(self.file):
                kernel = vars(self.file)[name]
                kernel = kernel.stock if isinstance(kernel, _StandIn) else kernel  # the innermost module decides
                stack.enter_context(replaced(self.file, name, _StandIn(kernel, partial(handle, name, kernel))))
            return self.forward(*args, **kwargs)


class _StandIn:
    """Other threads, which may be running another model, still get the stock function."""

    def __init__(self, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
        self.stock, self.ours, self.thread = stock, ours, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.ours if threading.get_ident() == self.thread else self.stock)(*args, **kwargs)


class _Follower:
    def __init__(self, branches: Branches, selection: Selection | None) -> None:
        self.branches, self.selection = branches, selection

    def __call__(self, place: _Place, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, _HANDLERS[place.function])(place, *args, **kwargs)

    def convolve(
        self, place: _Place, kernel: Callable[..., Tensor], values: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        reach = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
        out = self.branches.convolve(
            place, lambda row: kernel(row.mT, weight, *args, **kwargs).mT, self._in(values.mT), reach
        )
        return self._out(out).mT

    def scan(self, place: _Place, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The delta rules return a pair. Mamba-2 has other names for the states, and returns a pair only if asked."""
        mamba = "return_final_states" in kwargs
        first, last = ("initial_states", "return_final_states") if mamba else ("initial_state", "output_final_state")
        if kwargs.get(first) is not None or kwargs.get(last):
            raise Unpackable("its scan has a state of its own")
        leaves, structure = tree_flatten((args, kwargs))
        slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        options = [None if slot in slots else leaf for slot, leaf in enumerate(leaves)]  # these last until backward

        def on_blocks(parts: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
            given = dict(zip(slots, parts, strict=True))
            args, kwargs = tree_unflatten([given.get(slot, leaf) for slot, leaf in enumerate(options)], structure)
            return kernel(*args, **kwargs | {first: state, last: True})

        inputs = [self._in(leaves[slot]) if leaves[slot].ndim > 1 else leaves[slot] for slot in slots]
        out = self._out(self.branches.scan(place, on_blocks, inputs, kwargs.get("chunk_size", 64)))
        return out if mamba else (out, None)

    def _in(self, values: Tensor) -> Tensor:
        """``[rows, width, ...]`` as the forest's ``[1, tokens, ...]``."""
        if values.shape[:2] != (self.selection.shape if self.selection else (1, len(self.branches.forest.tokens))):
            raise Unpackable("a convolution or a scan has inputs that are not the sample's tokens")
        return self.selection.select(values) if self.selection else values

    def _out(self, values: Tensor) -> Tensor:
        return self.selection.spread(values) if self.selection else values

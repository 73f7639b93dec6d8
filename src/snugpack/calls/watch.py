"""Learn when a weight's ``.grad`` or ``.data`` is about to be used, so that a kept prefix can go backward first.

PyTorch has no hook for that. So while a prefix is kept, and only then, ``nn.Parameter`` has a property of each name.
Clipping, optimisers, loss scalers, callbacks and a subclass's own code all go through those.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from snugpack.calls.state import versions

_NAMES = ("grad", "data")
_WATCHES: list["Watch"] = []
_WATCHED: set[type] = set()
_PATCHES = ExitStack()
_CHANGING = Lock()


class Watch:
    """``before_use`` is given the attribute's name. ``after_change`` is called once a weight has been written to."""

    def __init__(self, before_use: Callable[[str], None], after_change: Callable[[], None]) -> None:
        self._before_use, self._after_change = before_use, after_change
        self._weights: dict[int, Tensor] = {}
        self._versions = versions([])
        self._pauses = 0

    def start(self, weights: Iterable[Tensor]) -> None:
        """Call this within a pause."""
        with _CHANGING:
            self._weights = {id(weight): weight for weight in weights}
            kinds = {_class_to_watch(one) for one in self._weights.values() if isinstance(one, nn.Parameter)}
            for kind in kinds - _WATCHED:
                _WATCHED.add(kind)
                for name in _NAMES:
                    _PATCHES.enter_context(patch.object(kind, name, _watched(getattr(kind, name), name)))
            if self not in _WATCHES:
                _WATCHES.append(self)

    def stop(self) -> None:
        with _CHANGING:
            self._weights, self._versions = {}, versions([])
            if self in _WATCHES:
                _WATCHES.remove(self)
                if not _WATCHES:
                    _PATCHES.close()
                    _WATCHED.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What happens within the block, in any thread, is our doing or the model's. PEFT writes to weights there."""
        self._pauses += 1
        try:
            if self._pauses == 1 and versions(self._weights.values()) != self._versions:
                self._after_change()
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._versions = versions(self._weights.values())

    def tell(self, weight: Tensor, name: str) -> None:
        if not self._pauses and id(weight) in self._weights:
            with self.paused():
                self._before_use(name)


def _class_to_watch(weight: Tensor) -> type:
    """A weight that is a subclass of tensors, such as torchao's, only passes for a ``Parameter``."""
    return nn.Parameter if issubclass(type(weight), nn.Parameter) else type(weight)


def _watched(stock: Any, name: str) -> property:
    def telling(access: Callable[..., Any]) -> Callable[..., Any]:
        def told(weight: Tensor, *value: Any) -> Any:
            for watch in tuple(_WATCHES):
                watch.tell(weight, name)
            return access(weight, *value)

        return told

    return property(telling(stock.__get__), telling(stock.__set__), telling(stock.__delete__))

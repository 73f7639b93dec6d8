"""Learn when a weight's ``.grad`` or ``.data`` is about to be used, so that a kept prefix can go backward first.

PyTorch has no hook for that. So while a prefix is kept, and only then, ``nn.Parameter`` has a property of each name.
Clipping, optimisers, loss scalers, callbacks and a subclass's own code all go through those.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from torch import Tensor, nn

_NAMES = ("grad", "data")
_WATCHES: list["Watch"] = []
_CHANGING = Lock()


class Watch:
    """``on_use`` is given the attribute's name."""

    def __init__(self, on_use: Callable[[str], None]) -> None:
        self._on_use, self._weights, self._pauses = on_use, set[int](), 0

    def start(self, weights: Iterable[Tensor]) -> None:
        with _CHANGING:
            self._weights = set(map(id, weights))
            if not _WATCHES:
                for name in _NAMES:
                    setattr(nn.Parameter, name, _watched(name))
            if self not in _WATCHES:
                _WATCHES.append(self)

    def stop(self) -> None:
        with _CHANGING:
            if self in _WATCHES:
                _WATCHES.remove(self)
                if not _WATCHES:
                    for name in _NAMES:
                        delattr(nn.Parameter, name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Uses within the block are the model's own or ours, in whichever thread autograd runs them."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def tell(self, weight: Tensor, name: str) -> None:
        if not self._pauses and id(weight) in self._weights:
            with self.paused():
                self._on_use(name)


def _watched(name: str) -> property:
    stock = getattr(Tensor, name)

    def telling(access: Callable[..., Any]) -> Callable[..., Any]:
        def told(weight: Tensor, *value: Any) -> Any:
            for watch in tuple(_WATCHES):
                watch.tell(weight, name)
            return access(weight, *value)

        return told

    return property(telling(stock.__get__), telling(stock.__set__), telling(stock.__delete__))

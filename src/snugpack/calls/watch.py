"""Learn when a weight's ``.grad`` or ``.data`` is about to be used, so that a kept prefix can go backward first.

PyTorch has no hook for that. So while a prefix is kept, and only then, ``nn.Parameter`` has a property of each name.
Clipping, optimisers, loss scalers, callbacks and a subclass's own code all go through those.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from torch import Tensor, nn

from snugpack.calls.state import versions

_NAMES = ("grad", "data")
_WATCHES: list["Watch"] = []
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
            if not _WATCHES:
                for name in _NAMES:
                    setattr(nn.Parameter, name, _watched(name))
            if self not in _WATCHES:
                _WATCHES.append(self)

    def stop(self) -> None:
        with _CHANGING:
            self._weights, self._versions = {}, versions([])
            if self in _WATCHES:
                _WATCHES.remove(self)
                if not _WATCHES:
                    for name in _NAMES:
                        delattr(nn.Parameter, name)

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


def _watched(name: str) -> property:
    stock = getattr(Tensor, name)

    def telling(access: Callable[..., Any]) -> Callable[..., Any]:
        def told(weight: Tensor, *value: Any) -> Any:
            for watch in tuple(_WATCHES):
                watch.tell(weight, name)
            return access(weight, *value)

        return told

    return property(telling(stock.__get__), telling(stock.__set__), telling(stock.__delete__))

"""A bound on what the threads that read images hold at one time."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition


class Allowance:
    """Threads take shares of ``most``, and wait until theirs is free. One that needs more than all of it runs alone."""

    def __init__(self, most: int) -> None:
        self._most, self._free, self._changed = most, most, Condition()

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._most)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()


# A thread that takes both takes them in this order.
FILE_BYTES = Allowance(2**27)
DECODED_PIXELS = Allowance(50_000_000)

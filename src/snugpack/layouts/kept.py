"""The prefixes that are kept at the moment, for the passes that hang from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from snugpack.attention.kept import Kept, Seen
from snugpack.layouts.base import Layout
from snugpack.layouts.forest import ForestLayout


class OpenPrefixes:
    def __init__(self) -> None:
        self._open: list[Kept] = []

    @contextmanager
    def seen_by(self, layout: Layout, *, keeps: bool, linked: bool = False) -> Iterator[Layout]:
        """Yield the layout of a pass that sees them all. If it ``keeps``, it is one of them within the block."""
        if not keeps and not self._open:
            yield layout
            return
        assert isinstance(layout, ForestLayout)
        earlier = tuple(map(Seen, self._open))
        if not keeps:
            yield replace(layout, earlier=earlier)
            return
        self._open.append(Kept(linked=linked))
        try:
            yield replace(layout, earlier=earlier, keep=self._open[-1])
        finally:
            self._open.pop().close()

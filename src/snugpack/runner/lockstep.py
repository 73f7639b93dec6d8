"""Run the fillers that keep a sharded process in step with the others. ``plan/lockstep.py`` says where they go."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import distributed

from snugpack.plan.lockstep import calls_of, with_fillers
from snugpack.plan.planner import Pass

Forward = Callable[[], Callable[[bool], None]]
"""Sends a filler forward, and returns what takes it backward, given whether that ends the step."""


class Lockstep:
    """Without passes it has no fillers. Otherwise all processes make it together."""

    def __init__(self, passes: Sequence[Pass], forward: Forward) -> None:
        self._forward, calls = forward, calls_of(one.level for one in passes)
        self._open: list[Callable[[bool], None]] = []
        everyones: list[Any] = [calls]
        if passes and distributed.is_initialized():
            everyones *= distributed.get_world_size()
            distributed.all_gather_object(everyones, calls)
        # The fillers before each backward of this process's own, and after the last.
        self._gaps = deque(with_fillers(calls, everyones).replace("F", "").split("B"))
        self.has_tail = bool(self._gaps[-1])

    def catch_up(self) -> None:
        """Call this before each backward, and after the last."""
        gap = self._gaps.popleft() if self._gaps else ""
        for number, call in enumerate(gap, 1):
            if call == "f":
                self._open.append(self._forward())
            else:
                self._open.pop()(number == len(gap))

"""The prefixes that one backbone keeps at the moment, and when they have to go."""

from collections.abc import Hashable

from torch import nn

from snugpack.attach.walk import modules_of, weights_of
from snugpack.calls.gradient import StepGradient
from snugpack.calls.prefixes import SharedPrefixes
from snugpack.calls.state import buffers_in
from snugpack.calls.watch import Watch
from snugpack.errors import SnugpackError
from snugpack.savings import Savings

_READ = "something reads the gradient between the micro-batches of a step"
_WRITTEN = "something changes the weights, or uses their .data, between the micro-batches of a step"


class KeptPrefixes:
    def __init__(self, backbone: nn.Module, savings: Savings) -> None:
        self._backbone, self._savings = backbone, savings
        self.watch = Watch(self._before_use, self._after_change)
        self.gradient = StepGradient(backbone, savings, self.watch)
        self.by_state: dict[Hashable, SharedPrefixes] = {}
        self.interruption: str | None = None  # why some had to go before their step's end

    def add(self, state: Hashable, shared: SharedPrefixes) -> None:
        self.by_state[state] = shared
        if shared.passes:
            self.watch.start([*weights_of(self._backbone), *buffers_in(modules_of(self._backbone))])

    def settle_and_drop(self, interruption: str | None = None) -> None:
        """Give the weights what has collected, and keep nothing."""
        try:
            self.gradient.settle()
        finally:
            self._drop(interruption)

    def _drop(self, interruption: str | None) -> None:
        self.watch.stop()
        self._savings.without_backward += self.gradient.close()
        was_keeping = any(shared.passes for shared in self.by_state.values())
        self.by_state, self.interruption = {}, interruption if was_keeping else None

    def _before_use(self, name: str) -> None:
        is_before_backward = self.gradient.prefixes and not self.gradient.went_backward  # as zero_grad may come
        if name == "data" or not is_before_backward:
            self.settle_and_drop(_WRITTEN if name == "data" else _READ)

    def _after_change(self) -> None:
        is_lost = any(prefix.has_gradient for prefix in self.gradient.prefixes)
        self._drop(_WRITTEN)
        if is_lost:
            raise SnugpackError(
                "The weights changed between the micro-batches of a step, so the prefix that those share cannot go "
                "backward. Give snugpack.packed the model, not the trainer, and mark no step."
            )

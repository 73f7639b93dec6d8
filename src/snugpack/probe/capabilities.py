"""``probe(model)``, and the one cache of what it has found."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from snugpack.attach.head import Head
from snugpack.attach.hooks import behaviour_of, hook_state
from snugpack.attach.hub_kernels import kernels_mode
from snugpack.attach.model import (
    called_model,
    configurations,
    device_of,
    embedding_rows,
    is_sharded,
    stock_model,
    without_data_parallel,
)
from snugpack.attach.rounding import precision_of
from snugpack.attach.walk import changed_modules, modules_of
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.plan.sample import TokenPath
from snugpack.probe.calls import find_call_layout, find_picture_call_layout, ignores_left_padding
from snugpack.probe.classifier import find_classifier_layout
from snugpack.probe.head import find_head
from snugpack.probe.keeping import SHARDED, Keeping, find_keeping
from snugpack.probe.layout import find_layout
from snugpack.probe.pictures import find_picture_layout
from snugpack.vision.passes import Load

T = TypeVar("T")
_SET_BY_SAVING = ("dtype", "architectures", "auto_map")  # on one process alone, which must not then probe alone
Findings = dict[Hashable, Any]

_MOST_STATES = 8  # of one model, which may go back and forth, as between training and evaluation under autocast
_CACHE: WeakKeyDictionary[nn.Module, dict[Hashable, Findings]] = WeakKeyDictionary()


def probe(model: nn.Module, *, causal: bool = True, forward: Callable[..., Any] | None = None) -> "Capabilities":
    """Return what the model allows as it is now. Ask again before each step: that is quick unless it has changed.

    ``model`` may be wrapped. ``forward`` stands in for calling it.
    """
    model = without_data_parallel(model)
    states, state = _CACHE.setdefault(called_model(model), {}), (causal, forward is None, _state(model))
    states[state] = states.pop(state, {})  # the last used comes last
    if len(states) > _MOST_STATES:
        del states[next(iter(states))]
    return Capabilities(model, causal, forward or model, state, states[state])


class Capabilities:
    """Each of these is tried when it is first read. Sharded processes have to read them together."""

    def __init__(
        self, model: nn.Module, causal: bool, forward: Callable[..., Any], state: Hashable, findings: Findings
    ) -> None:
        self.state = state  # equal as long as all that the findings depend on is
        self.model, self._causal, self._forward, self._findings = model, causal, forward, findings

    @property
    def layout(self) -> Layout:
        """The best layout that is exact."""
        return self._once(find_layout, self._causal, self._forward)

    @property
    def classifier_layout(self) -> Layout:
        """The same for a classifier, whose pooling has to be served too."""
        return self._once(find_classifier_layout)

    @property
    def call_layout(self) -> Layout:
        """The layout for a backbone's padded calls. If it does not pack, its obstacle says why."""
        return self._once(find_call_layout, self._forward)

    @property
    def head(self) -> Head:
        return self._once(find_head, self._causal)

    @property
    def keeping(self) -> Keeping:
        return self._once(find_keeping, self.layout, self._forward)

    @property
    def call_keeping(self) -> Keeping:
        """Whether prefixes can be kept from one padded call to the next."""
        if is_sharded(self.model):
            return Keeping(SHARDED)
        return self._once(find_keeping, self.call_layout, self._forward, case="call")

    @property
    def ignores_left_padding(self) -> bool:
        return self._causal and self._once(ignores_left_padding, self.layout)

    def picture_layout(self, layout: Layout, specimen: TokenPath, load: Load) -> Layout:
        """``layout`` is the model's for text, as the run has set it. ``specimen`` is a path with a picture."""
        case = (layout.name, layout.mode, layout.every_token, *sorted(specimen.columns))
        return self._once(find_picture_layout, layout, specimen, load, case=case)

    def picture_call_layout(self, call: PaddedCall) -> Layout:
        return self._once(find_picture_call_layout, self.call_layout, call)

    def _once(self, find: Callable[..., T], *arguments: Any, case: Hashable = None) -> T:
        if (find, case) not in self._findings:
            self._findings[find, case] = find(self.model, *arguments)
        return self._findings[find, case]


def _state(model: nn.Module) -> Hashable:
    """Return all that a finding can depend on, apart from the values of the weights."""
    stock, device = stock_model(model), device_of(model)
    modules = modules_of(stock)
    # Sharded processes must probe together, and one of them alone may have a hook that only watches the layers.
    watched = [stock, stock.get_output_embeddings() or stock] if is_sharded(model) else changed_modules(stock)
    hooks = hook_state(watched)
    settings: tuple[object, ...] = tuple(
        repr([item for item in vars(config).items() if item[0] not in _SET_BY_SAVING])
        for config in configurations(stock)
    )
    # A model may keep a scale of its logits, or another loss_function, outside its configuration.
    own = {name: value for name, value in vars(stock).items() if type(value) is float or "loss_function" in name}
    settings += tuple((name, behaviour_of(value) if callable(value) else value) for name, value in own.items())
    precision = stock.dtype, torch.is_autocast_enabled(device.type), precision_of(stock.dtype, device)
    return settings, tuple(map(id, modules)), hooks, embedding_rows(model), device, precision, kernels_mode(model)

"""The models of one ``packed`` block, which go through its steps together."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from snugpack.calls.backbone import PackedBackbone
from snugpack.calls.lookahead import Lookahead
from snugpack.calls.room import Room
from snugpack.savings import Savings
from snugpack.settings.packing import Packing

OPEN: list["Block"] = []
"""The blocks that this process is in."""


class Block:
    def __init__(self, holder: Any, packing: Packing, savings: Savings, said: list[str]) -> None:
        self.holder, self._packing, self._savings, self._said = holder, packing, savings, said
        self._backbones: dict[nn.Module, PackedBackbone] = {}
        self._wrappings: dict[nn.Module, ExitStack] = {}
        self._room = Room()

    @contextmanager
    def opened(self) -> Iterator[None]:
        OPEN.append(self)
        try:
            self.wrap()
            yield
        finally:
            OPEN.remove(self)
            self._release(list(self._backbones))

    def wrap(self) -> None:
        """Wrap the holder's models that are new, and let go of those that it no longer holds."""
        models = models_in(self.holder)
        self._release([model for model in self._backbones if model not in models])
        for model in (model for model in models if model not in self._backbones):
            backbone = PackedBackbone(model, self._packing, self._savings, self._said, self._room)
            self._backbones[model], self._wrappings[model] = backbone, ExitStack()
            self._wrappings[model].enter_context(backbone.wrapped())
            self._wrappings[model].enter_context(self._room.shared_with(model))
            self._wrappings[model].callback(backbone.step.end)

    def _release(self, models: list[nn.Module]) -> None:
        with ExitStack() as stack:
            for model in models:
                del self._backbones[model]
                stack.push(self._wrappings.pop(model))

    @contextmanager
    def expecting(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Show the backbones the labels of the calls within the block."""
        with ExitStack() as stack:
            for backbone in self._backbones.values():
                stack.enter_context(backbone.expecting(inputs))
            yield

    def begin_step(self, lookahead: Lookahead) -> None:
        self.end_step()
        for backbone in self._backbones.values():
            backbone.step.begin(lookahead)

    def end_step(self) -> None:
        """Every model's step ends, even if another's fails to."""
        with ExitStack() as stack:
            for backbone in self._backbones.values():
                stack.callback(backbone.step.end)

    @contextmanager
    def step(self, lookahead: Lookahead) -> Iterator[None]:
        self.begin_step(lookahead)
        try:
            yield
        finally:
            self.end_step()


def models_in(holder: Any) -> list[PreTrainedModel]:
    """Return the outermost transformers models in a module, or among an object's attributes, lists and mappings."""

    def inside(value: Any, depth: int) -> Iterator[PreTrainedModel]:
        if isinstance(value, PreTrainedModel):
            yield value
        elif isinstance(value, nn.Module):
            yield from (model for child in value.children() for model in inside(child, 0))
        elif depth and type(value) in (list, tuple, dict):
            items = value.values() if isinstance(value, dict) else value
            yield from (model for item in items for model in inside(item, depth - 1))

    held = holder if isinstance(holder, nn.Module | list | tuple | dict) else dict(getattr(holder, "__dict__", {}))
    return list(dict.fromkeys(inside(held, 2)))

"""What a model's result depends on beside its inputs. A kept prefix serves only calls in which all of it is equal."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

from snugpack.attach.model import replaced
from snugpack.attach.walk import modules_of, weights_of
from snugpack.private.torch import buffer_table, write_count

_PLAIN = {bool, int, float, str}
_CONTAINERS = {list, tuple, set, dict}
_KINDS = {*_PLAIN, *_CONTAINERS, Tensor}
_UNREAD = set(vars(nn.Module())) - {"training"}  # a module's tables of weights, children and hooks


def model_state(model: nn.Module) -> Hashable:
    """Return a value that differs once anything has, apart from the values of the weights."""
    modules = modules_of(model)
    weights = frozenset((id(weight), weight.requires_grad) for weight in weights_of(model))
    return weights, _switches(modules), versions(buffers_in(modules))


def _switches(modules: Sequence[nn.Module]) -> Hashable:
    """Return the modules' plain attributes, such as the training mode and which adapters are on, and at what scale."""
    values: list[Any] = []
    for _, name, value in _own_values(modules):
        kind = type(value)
        if kind in _CONTAINERS:
            values += [(name, item) for item in (value.values() if kind is dict else value) if type(item) in _PLAIN]
        else:
            values.append((name, versions([value]) if kind is Tensor else value))
    return tuple(values)


class Snapshot:
    """A model's switches, and which weights it trains. A prefix has to go backward as it went forward."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = [weight for weight in weights_of(model) if weight.requires_grad]
        self._values = [
            (module, name, copy(value) if type(value) in _CONTAINERS else value)
            for module, name, value in _own_values(modules_of(model))
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name, value in self._values:
                if vars(module).get(name) is not value:
                    stack.enter_context(replaced(module, name, value))
            for weight in (weight for weight in self.weights if not weight.requires_grad):
                stack.callback(weight.requires_grad_, False)
                weight.requires_grad_()
            yield


def _own_values(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str, Any]]:
    """Checkpointing and transformers' own hooks change no result, and are switched within a step."""
    for module in modules:
        own = vars(module)
        for name in sorted(own.keys() - _UNREAD):
            if type(own[name]) in _KINDS and "checkpointing" not in name and "hook" not in name:
                yield module, name, own[name]


def buffers_in(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [buffer for module in modules for buffer in buffer_table(module).values() if buffer is not None]


def versions(tensors: Iterable[Tensor]) -> frozenset[tuple[int, int]]:
    """Return a value that differs once a tensor has been replaced, or changed in place. PEFT may reorder weights."""
    return frozenset((id(tensor), 0 if tensor.is_inference() else write_count(tensor)) for tensor in tensors)

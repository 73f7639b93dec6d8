"""What a model's result depends on beside its inputs. A kept prefix serves only calls in which all of it is equal."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from snugpack.private.torch import buffer_table, write_count

_PLAIN = {bool, int, float, str}
_CONTAINERS = {list, tuple, set, dict}
_UNREAD = set(vars(nn.Module())) - {"training"}  # a module's tables of weights, children and hooks


def switches(modules: Sequence[nn.Module]) -> Hashable:
    """Return the modules' plain attributes, such as the training mode and which adapters are on, and at what scale."""
    values: list[Any] = []
    for module in modules:
        own = vars(module)
        for name in sorted(own.keys() - _UNREAD):
            value = own[name]
            kind = type(value)
            if kind in _PLAIN:
                if "checkpointing" not in name:  # which changes no result, and TRL switches it within a step
                    values.append((name, value))
            elif kind in _CONTAINERS:
                values += [(name, item) for item in (value.values() if kind is dict else value) if type(item) in _PLAIN]
            elif kind is Tensor:
                values.append((name, versions([value])))
    return tuple(values)


def buffer_versions(modules: Sequence[nn.Module]) -> Hashable:
    return versions([buffer for module in modules for buffer in buffer_table(module).values() if buffer is not None])


def versions(tensors: Iterable[Tensor]) -> frozenset[tuple[int, int]]:
    """Return a value that differs once a tensor has been replaced, or changed in place. PEFT may reorder weights."""
    return frozenset((id(tensor), 0 if tensor.is_inference() else write_count(tensor)) for tensor in tensors)

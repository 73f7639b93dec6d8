"""Quick walks over a model. With LoRA it has thousands of modules, and each call under ``packed`` looks at them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from torch import Tensor, nn

from snugpack.private.torch import child_table, has_hooks, weight_table

T = TypeVar("T")
_WALKED: ContextVar[dict[Any, Any] | None] = ContextVar("snugpack_walked", default=None)


@contextmanager
def walking_once() -> Iterator[None]:
    """Within the block the user adds or removes no module, weight or hook, so no walk is repeated."""
    token = _WALKED.set({})
    try:
        yield
    finally:
        _WALKED.reset(token)


def _remembered(walk: Callable[[nn.Module], T]) -> Callable[[nn.Module], T]:
    @wraps(walk)
    def once(model: nn.Module) -> T:
        walked = _WALKED.get()
        if walked is None:
            return walk(model)
        if (walk, model) not in walked:
            walked[walk, model] = walk(model)
        return walked[walk, model]

    return once


@_remembered
def modules_of(model: nn.Module) -> list[nn.Module]:
    """Return what ``model.modules()`` yields."""
    found: dict[int, nn.Module] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(list(child_table(module).values()))
    return list(found.values())


@_remembered
def weights_of(model: nn.Module) -> list[Tensor]:
    """Return what ``model.parameters()`` yields."""
    tables = filter(None, map(weight_table, modules_of(model)))
    return list({id(weight): weight for table in tables for weight in table.values() if weight is not None}.values())


@_remembered
def changed_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a hook, or a ``forward`` of their own."""
    return [module for module in modules_of(model) if has_hooks(module) or "forward" in vars(module)]

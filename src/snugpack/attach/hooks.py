"""The hooks that a user has put on a model, as opposed to those that shard, place or record it."""

import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from inspect import isroutine
from types import CodeType
from typing import Any, get_args

from torch import nn

from snugpack.private.torch import HookKind, global_hooks, gradient_hook_tables, has_hooks, module_hooks

Hook = Callable[..., Any]
ALL_KINDS: tuple[HookKind, ...] = get_args(HookKind)
_LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "snugpack")


def package_of(hook: Hook) -> str:
    return str(getattr(_function_of(hook), "__module__", "")).partition(".")[0]


def user_hooks(modules: Iterable[nn.Module], *kinds: HookKind) -> list[Hook]:
    """Return the user's hooks of these kinds that run for any of the modules, global ones included."""
    hooks = [hook for kind in kinds for hook in global_hooks(kind)]
    for module in filter(has_hooks, modules):
        hooks += [hook for kind in kinds for hook in module_hooks(module, kind)]
    return [hook for hook in hooks if _is_users(hook)]


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a hook of the user's sees this module's output or its gradient."""
    return bool(user_hooks([module], "forward", "backward_pre", "backward"))


def hook_state(modules: Iterable[nn.Module]) -> tuple[object, ...]:
    """Return a value that changes with the user's hooks, and with any ``forward`` that they have put on a module."""
    state: list[object] = [behaviour_of(hook) for hook in user_hooks([], *ALL_KINDS)]
    for module in modules:
        own = [vars(module)["forward"]] if "forward" in vars(module) else []
        if has_hooks(module):
            own += [hook for kind in ALL_KINDS for hook in module_hooks(module, kind)]
        state += [(id(module), behaviour_of(hook)) for hook in own if _is_users(hook)]
    return tuple(state)


def behaviour_of(function: Hook) -> object:
    """Return a function's code, with the plain values and the code that it has been bound to.

    So a hook that is made anew for each step stays the same, and one that a factory makes with another value does not.
    """
    inner = _function_of(function)
    bound = [*function.args, *function.keywords.values()] if isinstance(function, partial) else []
    bound += getattr(inner, "__defaults__", None) or ()
    for place, cell in enumerate(getattr(inner, "__closure__", None) or ()):
        with suppress(ValueError):  # the cell is empty
            if place not in _own_counters(inner.__code__):
                bound.append(cell.cell_contents)
    values = tuple(value if isinstance(value, bool | int | float | str) else _code_of(value) for value in bound)
    return _code_of(inner), values


@cache
def _own_counters(code: CodeType) -> set[int]:
    """Return the places of the ``nonlocal`` variables that a function assigns to. Those change with every call."""
    assigned = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF"}
    return {place for place, name in enumerate(code.co_freevars) if name in assigned}


@contextmanager
def without_gradient_hooks(model: nn.Module) -> Iterator[None]:
    """Keep the user's hooks on the weights from running. Such a hook may step an optimiser."""
    with ExitStack() as stack:
        for weight in model.parameters():
            for table in gradient_hook_tables(weight):
                stack.enter_context(_without_users(table))
        yield


@contextmanager
def _without_users(table: dict[Any, Hook]) -> Iterator[None]:
    """The hooks are replaced where they stand, so that their order stays."""
    users = {key: hook for key, hook in table.items() if _is_users(hook)}
    table.update(dict.fromkeys(users, lambda tensor: None))
    try:
        yield
    finally:
        table.update(users)


def _is_users(hook: Hook) -> bool:
    return package_of(hook) not in _LIBRARIES


def _function_of(hook: Hook) -> Hook:
    return hook.func if isinstance(hook, partial) else hook


def _code_of(value: object) -> object:
    return getattr(value, "__code__", type(value)) if isroutine(value) else type(value)

"""Have every ``transformers.Trainer`` of this process train, evaluate and predict under ``packed``."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakSet

from snugpack.everywhere.tally import record
from snugpack.savings import Savings
from snugpack.settings.packing import Packing

_METHODS = ("train", "evaluate", "predict")
_WRAPPERS: WeakSet[Callable[..., Any]] = WeakSet()
_RUNNING: list[Any] = []  # the trainers that are in one of those methods
_SAID: list[str] = []


def pack_trainers(module: ModuleType) -> None:
    """``module`` is ``transformers.trainer``. A class is wrapped when it is first used, with its own overrides."""
    stock = module.Trainer.__init__

    @wraps(stock)
    def __init__(trainer: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(trainer)
        for name in _METHODS:
            method = inspect.getattr_static(kind, name)
            if inspect.isfunction(method) and method not in _WRAPPERS:
                setattr(kind, name, _packed(method))
        stock(trainer, *args, **kwargs)

    module.Trainer.__init__ = __init__


def _packed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Only now, since these import the module whose import is still being finished in ``pack_trainers``.
        from snugpack.calls.context import packing_calls

        if any(trainer is one for one in _RUNNING):
            return method(trainer, *args, **kwargs)
        savings, reason = Savings(), _why_not(trainer)
        _RUNNING.append(trainer)
        try:
            if reason:
                return method(trainer, *args, **kwargs)
            with packing_calls(trainer, Packing(), savings, _SAID):
                return method(trainer, *args, **kwargs)
        finally:
            _RUNNING.pop()
            record(savings, [reason] if reason else _SAID)

    _WRAPPERS.add(wrapper)
    return wrapper


def _why_not(trainer: Any) -> str | None:
    from snugpack.calls.block import OPEN, models_in

    models, name = models_in(trainer), type(trainer).__name__
    if not models:
        return f"{name} holds no transformers model."
    is_ours = any(kind.__module__.startswith("snugpack.") for kind in type(trainer).__mro__)
    if is_ours or any(model in models_in(block.holder) for block in OPEN for model in models):
        return f"The program already packs its {name}."
    return None

"""Put a forward and two hooks on a model, such that a copy or a pickle of it computes as the stock model does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from operator import itemgetter
from typing import Any

from torch import nn


@contextmanager
def wrapping(
    model: nn.Module,
    backbone: nn.Module,
    forward: Callable[..., Any],
    enter: Callable[..., None],
    leave: Callable[..., None],
) -> Iterator[None]:
    """``forward`` goes on the backbone. ``enter`` and ``leave`` run around each call of the whole model."""
    wrapper = _Forward(backbone, forward)
    backbone.forward = wrapper
    try:
        with (
            model.register_forward_pre_hook(_Hook(enter), with_kwargs=True, prepend=True),
            model.register_forward_hook(_Hook(leave), always_call=True),
        ):
            yield
    finally:
        wrapper.remove()


class _Forward:
    def __init__(self, backbone: nn.Module, ours: Callable[..., Any]) -> None:
        update_wrapper(self, backbone.forward)
        self._backbone, self._stock, self._current = backbone, backbone.forward, ours
        self._was_replaced = "forward" in vars(backbone)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._current(*args, **kwargs)

    def remove(self) -> None:
        """If someone has wrapped this in turn, theirs has to stay, and this only passes calls on."""
        self._current = self._stock
        if vars(self._backbone).get("forward") is self:
            del self._backbone.forward
            if self._was_replaced:
                self._backbone.forward = self._stock

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy, this becomes the copy's own stock ``forward``."""
        return (itemgetter(0), ((self._stock,),)) if self._was_replaced else (getattr, (self._backbone, "forward"))


class _Hook:
    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> None:
        self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy, this becomes a built-in that takes any arguments and does nothing, so no pickle needs snugpack."""
        return getattr, ((), "__init__")

"""Put a forward and two hooks on a model, such that a copy or a pickle of it has none of them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from snugpack.attach.model import replaced


@contextmanager
def wrapping(
    model: nn.Module,
    backbone: nn.Module,
    forward: Callable[..., Any],
    enter: Callable[..., Any],
    leave: Callable[..., Any],
) -> Iterator[None]:
    """``forward`` goes on the backbone. ``enter`` and ``leave`` run around each call of the whole model."""
    own = vars(backbone).get("forward")

    def unwrap(attributes: dict[str, Any]) -> None:
        if attributes.get("forward") is forward:  # or someone has wrapped ours, and theirs has to stay
            del attributes["forward"]
            attributes.update({} if own is None else {"forward": own})

    def state(inner: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        attributes = dict(inner())
        attributes.pop("__getstate__", None)
        unwrap(attributes)
        for name, table in attributes.items():
            if name.startswith("_forward_") and isinstance(table, dict):
                attributes[name] = OrderedDict(item for item in table.items() if item[0] not in ours)
        return attributes

    with ExitStack() as stack:
        ours = [
            stack.enter_context(model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)).id,
            stack.enter_context(model.register_forward_hook(leave, always_call=True)).id,
        ]
        for module in {model, backbone}:
            stack.enter_context(replaced(module, "__getstate__", partial(state, module.__getstate__)))
        stack.callback(unwrap, vars(backbone))
        backbone.forward = forward
        yield

"""How much of a batch ``preprocess_logits_for_metrics`` has to see at once."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugpack.plan.sample import IGNORE
from snugpack.private.torch import tree_leaves, tree_map

Preprocess = Callable[[Tensor, Tensor | None], Any]
Part = Literal["tokens", "rows", "batch"]

# Operations along one dimension, with the place of that among their arguments.
_ALONG = dict.fromkeys(("argmax", "argmin", "max", "amax", "softmax", "log_softmax", "logsumexp"), 1) | {"topk": 2}
_NEUTRAL = {"detach", "clone", "contiguous", "to", "cpu", "float", "half", "long", "int", "dim", "ndim", "dtype"}
_ROWS, _WIDTH = 3, 12


class _Watch(TorchFunctionMode):
    """Notes whether anything is done that could let one token's result depend on another token, or on its place."""

    tokenwise = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        place = _ALONG.get(name)
        if place is None:
            self.tokenwise &= name in _NEUTRAL
        else:
            dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", -(name == "topk")))
            self.tokenwise &= bool(args) and args[0].ndim == 3 and isinstance(dim, int) and dim in (-1, 2)
        return func(*args, **kwargs)


def smallest_part(preprocess: Preprocess, like: Tensor, *, labelled: bool) -> Part:
    """Try it on a few random logits of the kind of ``like``.

    Random values cannot show that tokens are independent, since a rule may wait for an end token or a late position.
    So that is read from the operations. Rows are independent if they give alone what they give together.
    """
    generator, vocabulary = torch.Generator().manual_seed(0), like.shape[-1]
    logits = torch.randn(_ROWS, _WIDTH, vocabulary, generator=generator).to(like)
    labels = torch.randint(vocabulary, (_ROWS, _WIDTH), generator=generator).to(like.device)
    for row in range(_ROWS):
        labels[row, : row + 1] = labels[row, _WIDTH - 2 * row :] = IGNORE

    def arguments(rows: slice) -> tuple[Tensor, Tensor | None]:
        return logits[rows].clone(), labels[rows].clone() if labelled else None

    try:
        given = arguments(slice(None))
        with _Watch() as watch:
            together = tree_leaves(preprocess(*given))
        alone = tree_leaves(joined([preprocess(*arguments(slice(row, row + 1))) for row in range(_ROWS)], 0))
        for one, other in zip(alone, together, strict=True):
            torch.testing.assert_close(one, other, equal_nan=True)
    except Exception:  # it may need what only real rows hold, and a real fault shows again on those
        return "batch"
    return "tokens" if watch.tokenwise and all(one.shape[:2] == labels.shape for one in together) else "rows"


def joined(results: Sequence[Any], dim: int) -> Any:
    """Results may be tensors, or tuples and mappings of them."""
    return results[0] if len(results) == 1 else tree_map(lambda *parts: torch.cat(parts, dim), *results)

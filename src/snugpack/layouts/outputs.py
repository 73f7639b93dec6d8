"""A backbone's outputs for passes, back in the padded shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.errors import SnugpackError
from snugpack.layouts.call import PaddedCall
from snugpack.plan.sample import Ints
from snugpack.private.torch import tree_leaves, tree_map_only
from snugpack.vision.tower import ENCODED

BY_TOKEN = ("last_hidden_state", "hidden_states", "router_logits")


def padded_output(call: PaddedCall, outputs: Sequence[Any], sizes: Sequence[int], index: Ints) -> Any:
    """``index`` gives each cell's token in the passes, laid end to end, which have ``sizes`` tokens."""
    mask, pooler = call.mask, getattr(call.backbone, "pooler", None)
    known = {"image_outputs": call.arguments[ENCODED]["image"]} if call.pictures else {}  # for the whole call

    def restore(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        if isinstance(parts[0], tuple | list):
            return tuple(map(restore, zip(*parts, strict=True)))
        # Router logits have no dimension for rows.
        flat = parts[0].shape[0] == sizes[0] and parts[0].ndim == 2
        if not flat and parts[0].shape[:2] != (1, sizes[0]):
            raise Unpackable(f"it returns a tensor of shape {tuple(parts[0].shape)}, which is not one for each token")
        tokens = [part if flat else part[0] for part in parts]
        values = tokens[0] if len(tokens) == 1 else torch.cat(tokens)
        cells = values.index_select(0, to_device(index.ravel(), values.device))
        guard_padding(cells, mask)
        return cells if flat else cells.unflatten(0, mask.shape)

    fields = {name: value for name, value in known.items() if hasattr(outputs[0], name)}
    for name in (name for name in outputs[0] if name not in known):
        if name in BY_TOKEN:
            fields[name] = restore([output[name] for output in outputs])
        elif name == "pooler_output" and isinstance(pooler, nn.Module):
            fields[name] = pooler(fields["last_hidden_state"])
        else:
            raise Unpackable(f"it returns {name}, which cannot be put back into rows")
    return type(outputs[0])(**fields)


def guard_padding(values: Tensor, mask: np.ndarray) -> None:
    """Stop backward if the loss has read ``values`` at padding, where they are not the stock model's."""
    if not values.requires_grad or mask.all():
        return
    padding = to_device(np.flatnonzero(~mask), values.device)

    def check(grad: Tensor | None) -> None:
        # What is not finite comes from an overflow of float16, which the loss scaler sees to.
        if grad is not None and grad.reshape(mask.size, -1)[padding].nan_to_num(0, 0, 0).any():
            raise SnugpackError(
                "The loss reads the model's output at padding, which snugpack.packed does not compute. Mask those "
                "positions (with left padding, also the label of each row's first token), or train without it."
            )

    values.register_hook(check)


def token_rows(output: Any) -> list[Tensor]:
    """Return each tensor of a pass's output that has a value for every token, with the tokens first."""
    leaves = tree_leaves([output.get(name) for name in BY_TOKEN])
    return [leaf if leaf.ndim == 2 else leaf.squeeze(0) for leaf in leaves if leaf is not None]


def followed_by(output: Any, others: Sequence[Sequence[Tensor]]) -> Any:
    """Return a pass's output with more tokens after its own. Each of the ``others`` is like its ``token_rows``."""
    following = zip(*others, strict=True)

    def extend(own: Tensor) -> Tensor:
        rows = next(following)
        return torch.cat([own, *rows]) if own.ndim == 2 else torch.cat([own.squeeze(0), *rows])[None]

    extended = {name: tree_map_only(Tensor, extend, output[name]) for name in BY_TOKEN if others and name in output}
    return type(output)(**{**output, **extended})

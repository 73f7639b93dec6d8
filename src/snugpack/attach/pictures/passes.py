"""A layout's passes with pictures. The tower gets each distinct one once, and the layout is the language model's."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from snugpack.attach.layout import Layout, attached
from snugpack.attach.model import device_of, replaced, stock_model
from snugpack.attach.pictures.vision import Vision, pictures_in_order
from snugpack.data.pictures.inputs import Inputs, join_inputs
from snugpack.devices import to_device
from snugpack.plan.batches import Batch
from snugpack.plan.sample import Picture, TokenPath

_ORDINARY = 7  # a token that is no model's placeholder

Load = Callable[[Picture], Inputs]
_Placed = list[tuple[Hashable, TokenPath, Picture]]  # pictures with equal keys go through the tower as one


@dataclass(frozen=True)
class PicturePasses:
    """Without ``vision``, a pass is one path, and the stock model gets its pixels.

    Attributes:
        stand_in: A path whose first picture goes through the tower in passes that have none, to no effect. Sharded
            processes need that, since they all have to call the same modules.
    """

    layout: Layout
    vision: Vision | None
    load: Load
    stand_in: TokenPath | None = None

    def inputs(self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath]) -> dict[str, Any]:
        """The model's keyword arguments. The call needs ``attached`` around it."""
        device = device_of(model)
        if not (placed := self._placed(batch, paths)):
            return self.layout.inputs(batch, device)
        inputs = self.layout.beside_pictures(paths).inputs(batch, device)
        distinct = {key: picture for key, _, picture in placed}
        loaded = {picture.digest: self.load(picture) for picture in distinct.values()}
        if self.vision and (positions := self.vision.positions(batch, paths, loaded)) is not None:
            inputs["position_ids"] = to_device(positions, device)
        return inputs | _on_model(model, join_inputs([loaded[picture.digest] for picture in distinct.values()]))

    @contextmanager
    def attached(
        self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath], *, backward_later: bool = False
    ) -> Iterator[None]:
        """The tower runs inside the wrapped forward, where sharding engines expect it."""
        vision, attachment = self.vision, self.layout.attachment(batch)
        with ExitStack() as stack:
            if vision is not None:
                attachment = vision.outside_towers(attachment)
                if placed := self._placed(batch, paths):
                    forward = partial(_with_features, vision, placed, vision.owner.forward)
                    stack.enter_context(replaced(vision.owner, "forward", forward))
                elif self.stand_in is not None:
                    forward = partial(self._with_stand_in, model, vision, self.stand_in, vision.owner.forward)
                    stack.enter_context(replaced(vision.owner, "forward", forward))
            stack.enter_context(attached(model, attachment, backward_later=backward_later))
            yield

    def worst_paths(self, specimen: TokenPath, size: int, longest: int) -> list[TokenPath]:
        """Supervised paths of about ``size`` in all, full of the largest picture as if it were new each time."""
        picture = max(specimen.pictures, key=lambda one: one.end - one.start)
        piece, tensors = specimen.take(slice(picture.start, picture.end)), self.load(picture)
        stride, paths = len(piece) + 1, list[TokenPath]()
        # Paths of whole pictures hold most of them, unless that leaves the pass smaller.
        options = max(1, (longest - 1) // stride) * stride + 1, max(2, longest)
        for length in max((self.layout.worst_lengths(size, option) for option in options), key=sum):
            text, starts = np.full(length, _ORDINARY), range(1, length - stride + 1, stride)
            tokens, columns = text.copy(), {name: np.zeros_like(text) for name in piece.columns}
            for start in starts:
                for into, values in (tokens, piece.tokens), *zip(columns.values(), piece.columns.values(), strict=True):
                    into[start : start + len(piece)] = values
            pictures = tuple(Picture(start, start + len(piece), f"{len(paths)} {start}", tensors) for start in starts)
            paths.append(TokenPath(tokens, text, columns=columns, pictures=pictures))
        return paths

    def _placed(self, batch: Batch, paths: Sequence[TokenPath]) -> _Placed:
        placed = enumerate(pictures_in_order(batch, paths))
        return [(picture.digest if self.layout.shares else number, path, picture) for number, (path, picture) in placed]

    def _with_stand_in(
        self, model: nn.Module, vision: Vision, path: TokenPath, forward: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        picture = path.pictures[0]
        features = vision.encode(_on_model(model, self.load(picture)), {0: vision.placeholders(path, picture)})
        nothing = sum(0 * values.mean() for values in tree_leaves(features.arguments([0])) if values is not None)
        with vision.language.get_input_embeddings().register_forward_hook(lambda _, args, out: out + nothing):
            return forward(*args, **kwargs)


def _with_features(vision: Vision, placed: _Placed, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    features = vision.encode(kwargs, {key: vision.placeholders(path, picture) for key, path, picture in placed})
    return forward(*args, **kwargs | features.arguments([key for key, *_ in placed]))


def _on_model(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    device, dtype = device_of(model), stock_model(model).dtype
    tensors = {name: values.to(device) for name, values in inputs.items()}
    return {name: values.to(dtype) if values.is_floating_point() else values for name, values in tensors.items()}

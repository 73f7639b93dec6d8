"""Passes with pictures. The tower gets each distinct one once, and the layout is the language model's alone."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from snugpack.attach.attachment import Attachment, attached
from snugpack.attach.model import device_of, replaced, stock_model
from snugpack.devices import to_device
from snugpack.plan.batches import Batch
from snugpack.plan.sample import COPY, Picture, TokenPath
from snugpack.private.torch import tree_leaves
from snugpack.vision.inputs import Inputs, join_inputs
from snugpack.vision.tower import Vision, pictures_in_order

_ORDINARY = 7  # a token that is no model's placeholder

Load = Callable[[Picture], Inputs]
_Placed = list[tuple[Hashable, TokenPath, Picture]]  # pictures with equal keys go through the tower as one


@dataclass(frozen=True)
class PicturePasses:
    """Without ``vision``, a pass is one path, and the stock model gets its pixels.

    Attributes:
        merges: Whether equal pictures go through the tower as one.
        stand_in: A path whose first picture goes through the tower in passes that have none, to no effect. Sharded
            processes need that, since they all have to call the same modules.
    """

    vision: Vision | None
    load: Load
    merges: bool = False
    stand_in: TokenPath | None = None

    def inputs(self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath]) -> dict[str, Any]:
        """Return the keyword arguments that the model needs beside the tokens. The paths hold some picture."""
        distinct = {key: picture for key, _, picture in self._placed(batch, paths)}
        loaded = {picture.digest: self.load(picture) for picture in distinct.values()}
        inputs = _on_model(model, join_inputs([loaded[picture.digest] for picture in distinct.values()]))
        positions = self.vision.positions(batch, paths, loaded) if self.vision else None
        if positions is not None:
            inputs["position_ids"] = to_device(positions, device_of(model))
        return inputs

    @contextmanager
    def attached(
        self, model: nn.Module, attachment: Attachment, batch: Batch, paths: Sequence[TokenPath], backward_later: bool
    ) -> Iterator[None]:
        """The tower runs inside the wrapped forward, where sharding engines expect it."""
        vision, placed = self.vision, self._placed(batch, paths)
        with ExitStack() as stack:
            if vision is not None:
                attachment = vision.outside_towers(attachment)
                if placed:
                    forward = partial(_with_features, vision, placed, vision.owner.forward)
                    stack.enter_context(replaced(vision.owner, "forward", forward))
                elif self.stand_in is not None:
                    forward = partial(self._with_stand_in, model, vision, self.stand_in, vision.owner.forward)
                    stack.enter_context(replaced(vision.owner, "forward", forward))
            stack.enter_context(attached(model, attachment, backward_later=backward_later))
            yield

    def worst_paths(
        self, specimen: TokenPath, lengths_up_to: Callable[[int], list[int]], longest: int
    ) -> list[TokenPath]:
        """Return supervised paths that are full of the largest picture, as if it were new each time.

        ``lengths_up_to`` gives the path lengths of the layout's worst pass, for a limit on one path.
        """
        picture = max(specimen.pictures, key=lambda one: one.end - one.start)
        piece, tensors = specimen.take(slice(picture.start, picture.end)), self.load(picture)
        stride, paths = len(piece) + 1, list[TokenPath]()
        # Paths of whole pictures hold most of them, unless that leaves the pass smaller.
        limits = max(1, (longest - 1) // stride) * stride + 1, max(2, longest)
        for length in max(map(lengths_up_to, limits), key=sum):
            text, starts = np.full(length, _ORDINARY), range(1, length - stride + 1, stride)
            tokens, columns = text.copy(), {name: np.zeros_like(text) for name in piece.columns}
            for start in starts:
                tokens[start : start + len(piece)] = piece.tokens
                for name, values in piece.columns.items():
                    columns[name][start : start + len(piece)] = values
            pictures = tuple(Picture(start, start + len(piece), f"{len(paths)} {start}", tensors) for start in starts)
            paths.append(TokenPath(tokens, text, columns=columns, pictures=pictures))
        return paths

    def _placed(self, batch: Batch, paths: Sequence[TokenPath]) -> _Placed:
        placed: _Placed = []
        for number, (path, picture) in enumerate(pictures_in_order(batch, paths)):
            key = (picture.digest, int(path.column(COPY)[0])) if self.merges else number
            placed.append((key, path, picture))
        return placed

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

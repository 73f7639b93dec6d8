"""The part of a multimodal model that puts pictures among its tokens."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from snugpack.attach.attachment import Attachment
from snugpack.attach.model import stock_model
from snugpack.attention.rule import Unpackable
from snugpack.plan.batches import Batch
from snugpack.plan.sample import Picture, TokenPath
from snugpack.vision.inputs import Inputs, join_inputs

ENCODED = "mm_encoder_outputs"
"""The argument by which transformers' models take what their towers have computed."""

_TOWERS_OWN = ("last_hidden_state", "hidden_states", "attentions")  # outputs that the language model does not read


def picture_token(config: Any) -> int | None:
    return getattr(config, "image_token_id", getattr(config, "image_token_index", None))


def language_model(model: nn.Module) -> PreTrainedModel:
    """Return the innermost model that holds the embeddings of text, and so none of the towers."""
    stock = stock_model(model)
    parts = [part for part in stock.modules() if isinstance(part, PreTrainedModel)]
    return [part for part in parts if stock.get_input_embeddings() in part.modules()][-1]


class Vision:
    """``owner`` calls the tower, puts its features in the placeholders' places, and calls ``language``."""

    def __init__(self, model: nn.Module) -> None:
        stock = stock_model(model)
        parts = [part for part in stock.modules() if isinstance(part, PreTrainedModel)]
        owners = [
            part for part in parts if hasattr(part, "get_image_features") and ENCODED in _names(type(part).forward)
        ]
        self.token, self.language = picture_token(stock.config), language_model(model)
        if not owners or self.token is None or self.language is owners[-1]:
            raise Unpackable("its tower cannot be run apart from its language model")
        self.owner: Any = owners[-1]

    def encode(self, arguments: Mapping[str, Any], placeholders: Mapping[Any, int]) -> "Features":
        """Call the tower once on the pictures in ``arguments``, which have this many ``placeholders`` each."""
        encode = self.owner.get_image_features
        given = {name: arguments[name] for name in arguments.keys() & _names(encode) if arguments[name] is not None}
        return Features(encode(**given, return_dict=True), placeholders)

    def outside_towers(self, attachment: Attachment) -> Attachment:
        """Keep an attachment to the language model, since a tower has tokens and attention of its own."""
        layers = set(self.language.modules())

        def attach(module: nn.Module) -> AbstractContextManager[object]:
            if module in layers:
                return attachment(module)
            return attachment(self.language) if self.language in module.modules() else nullcontext()

        return attach

    def placeholders(self, path: TokenPath, picture: Picture) -> int:
        return int(np.count_nonzero(path.tokens[picture.start : picture.end] == self.token))

    def positions(self, batch: Batch, paths: Sequence[TokenPath], inputs: Mapping[str, Inputs]) -> np.ndarray | None:
        """Return ``[axes, *batch.tokens.shape]``, if pictures have positions on several axes, as in Qwen's models."""
        if not hasattr(self.owner, "get_rope_index"):
            return None
        names, rows = _names(self.owner.get_rope_index), []
        for path in paths:
            arrays = {"input_ids": path.tokens, "mm_token_type_ids": path.column("mm_token_type_ids")}
            given = {name: torch.tensor(values)[None].long() for name, values in arrays.items() if name in names}
            own = (inputs[picture.digest] for picture in path.pictures)
            given |= join_inputs([{name: one[name].cpu() for name in one.keys() & names} for one in own])
            rows.append(self.owner.get_rope_index(**given)[0][:, 0].numpy())
        positions = np.zeros((len(rows[0]), batch.tokens.size), dtype=rows[0].dtype)
        positions[:, np.concatenate(batch.places)] = np.concatenate(rows, axis=1)
        return positions.reshape(len(positions), -1, batch.tokens.shape[-1])


class Features:
    """The tower's output for distinct pictures. ``placeholders`` lists them in the order that it was given them."""

    def __init__(self, output: Any, placeholders: Mapping[Any, int]) -> None:
        self.output = output
        ends = np.cumsum([0, *(item.shape[:-1].numel() for item in output.pooler_output)])
        wanted = np.cumsum([0, *placeholders.values()])
        if ends[-1] != wanted[-1] or not np.isin(wanted, ends).all():
            raise Unpackable(f"its tower gives {ends[-1]:,} features for {wanted[-1]:,} placeholders")
        edges = np.searchsorted(ends, wanted).tolist()
        self._items = dict(zip(placeholders, map(range, edges, edges[1:]), strict=True))

    def arguments(self, pictures: Sequence[Hashable]) -> dict[str, Any]:
        """Return what the model takes in place of these pictures' pixels. A picture may come several times."""
        items, count = [item for picture in pictures for item in self._items[picture]], len(self.output.pooler_output)

        def pick(values: Any) -> Any:
            if isinstance(values, Tensor):
                return values[items] if len(values) == count else values
            if len(values) == count and all(isinstance(value, Tensor) for value in values):
                return [values[item] for item in items]
            return [pick(value) for value in values]  # for each layer, as in Qwen3-VL

        fields = {name: pick(values) for name, values in self.output.items() if name not in _TOWERS_OWN}
        return {"pixel_values": None, ENCODED: {"image": type(self.output)(**fields)} if items else None}


def pictures_in_order(batch: Batch, paths: Sequence[TokenPath]) -> list[tuple[TokenPath, Picture]]:
    """Return a batch's pictures as its placeholders come, each with one of its paths."""
    pairs = zip(paths, batch.places, strict=True)
    starts = {int(places[picture.start]): (path, picture) for path, places in pairs for picture in path.pictures}
    return [starts[start] for start in sorted(starts)]


def _names(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)

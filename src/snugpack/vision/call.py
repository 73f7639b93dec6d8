"""The pictures of a padded call. The tower gets each distinct one once, before the language model is called."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch

from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.errors import SnugpackError
from snugpack.plan.batches import Batch
from snugpack.plan.sample import TokenPath
from snugpack.vision.inputs import Inputs, find_pictures, join_inputs, picture_inputs
from snugpack.vision.tower import Vision, picture_token, pictures_in_order


class CallPictures:
    """``rows`` has each row's pictures, by their place in the padded row.

    Equal pictures count as one only with ``merge``, and only in rows whose numbers in ``copies`` are equal.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        tokens: np.ndarray,
        mask: np.ndarray,
        config: Any,
        *,
        merge: bool,
        copies: Sequence[int],
    ) -> None:
        self._arguments, self._tokens = arguments, tokens
        self._seen: defaultdict[bytes, list[tuple[str, Inputs]]] = defaultdict(list)
        self._numbers, self._merge = count(), merge
        token = picture_token(config)
        if arguments.get("input_ids") is None or token is None:
            raise Unpackable("nothing tells which of its tokens stand for pictures")
        try:
            inputs = picture_inputs(arguments)
            if any(values.requires_grad for values in inputs.values()):
                raise Unpackable("its pixel_values need a gradient")
            found = find_pictures(inputs, tokens == token, self._name)
        except SnugpackError as reason:
            raise Unpackable(str(reason)) from None
        self.rows = [
            tuple(replace(picture, digest=f"{picture.digest} {copy}") for picture in row)
            for row, copy in zip(found, copies, strict=True)
        ]
        if not all(real[one.start : one.end].all() for row, real in zip(self.rows, mask, strict=True) for one in row):
            raise Unpackable("there is padding inside a picture")
        self._distinct = {picture.digest: picture.source for row in self.rows for picture in row}
        self.repeats = len(self._distinct) < sum(map(len, self.rows))

    def encode(self, vision: Vision) -> dict[str, Any]:
        """Run the tower. The result is the call's arguments, with all its features in place of its pixels."""
        placed = [(TokenPath(tokens), one) for tokens, row in zip(self._tokens, self.rows, strict=True) for one in row]
        placeholders = {picture.digest: vision.placeholders(path, picture) for path, picture in placed}
        distinct = join_inputs(list(self._distinct.values()))
        self._vision, self._features = vision, vision.encode({**self._arguments, **distinct}, placeholders)
        return {**self._arguments, **self._features.arguments([picture.digest for _, picture in placed])}

    def of_forest(self, batch: Batch, paths: Sequence[TokenPath], device: torch.device) -> dict[str, Any]:
        """Return what a pass of some of the call's paths needs beside its tokens. ``encode`` comes first."""
        inputs = self._features.arguments([picture.digest for _, picture in pictures_in_order(batch, paths)])
        positions = self._vision.positions(batch, paths, self._distinct)
        if positions is not None and self._arguments.get("position_ids") is None:
            inputs["position_ids"] = to_device(positions, device)
        return inputs

    def _name(self, inputs: Inputs) -> str:
        """Pictures are compared on their device, and only where a few of their pixels agree."""
        pixels = inputs["pixel_values"].flatten()
        alike = self._seen[pixels[:: len(pixels) // 61 + 1].float().cpu().numpy().tobytes()]
        for name, other in alike if self._merge else ():
            if all(torch.equal(values, other[key]) for key, values in inputs.items()):
                return name
        alike.append((str(next(self._numbers)), inputs))
        return alike[-1][0]

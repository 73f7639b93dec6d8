"""A model's stock processor, asked about one picture at a time, so that a picture is the same in every chat."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from snugpack.errors import BadFile, SnugpackError
from snugpack.plan.sample import TYPES, Picture, TokenPath
from snugpack.vision.files import measure_picture, open_picture
from snugpack.vision.inputs import PICTURE_INPUTS, Inputs, join_inputs
from snugpack.vision.pixels import Size

_TEXT_INPUTS = ("input_ids", "attention_mask", "text_replacement_offsets", *TYPES)
_REMEMBERED = 4096  # files that are not read again when another row names them


@dataclass(frozen=True)
class _Expansion:
    text: str
    placeholders: int


class PictureProcessor:
    """``load`` gives the stock processor. It is called only once there is a picture.

    ``settings`` are the texts of its files.

    Attributes:
        token_id: The placeholder, whose embedding the model replaces with a picture's features.
    """

    def __init__(self, load: Callable[[], Any], token_id: int | None, settings: list[str]) -> None:
        self._load, self.token_id, self._settings = load, token_id, settings
        self.has_files = bool(settings)
        self._measured: dict[str | bytes, tuple[str, Size]] = {}
        self._expansions: dict[Size, _Expansion] = {}
        self._types: dict[str, dict[int, int]] = {}  # for each column of token types, the ids that are not of type 0
        self._checked: set[bool] = set()  # whether a prompt with several pictures has been, and one with one

    @cached_property
    def stock(self) -> Any:
        try:
            stock = self._load()
        except SnugpackError as error:
            raise BadFile(f"The data has pictures, but {error}") from None
        if self.token_id is None or not getattr(stock, "image_token", None):
            raise _unsupported(stock, "it has no placeholder for a picture")
        return stock

    def fingerprint(self) -> str:
        return f"{self.token_id} {self._settings}"

    def expand(self, prompt: str, pictures: Sequence[str | bytes]) -> str:
        """Return the prompt with each picture's placeholder replaced by what the stock processor puts there."""
        if not pictures:
            return prompt
        placeholder = self.stock.image_token
        first, *others = prompt.split(placeholder)
        if len(others) != len(pictures):
            raise SnugpackError(
                f"the chat has {len(pictures):,} pictures, but the model's template writes {len(others):,} "
                f"placeholders ({placeholder}) for them."
            )
        text = first + "".join(self._expansion(one).text + after for one, after in zip(pictures, others, strict=True))
        several = len(pictures) > 1
        if several not in self._checked:
            self._check(prompt, pictures, text)
            self._checked.add(several)
        return text

    def mark(self, path: TokenPath, pictures: Sequence[str | bytes]) -> TokenPath:
        """Return the path of an expanded text, with its pictures and the token types that the stock processor gives."""
        if not pictures:
            return path
        places = np.flatnonzero(path.tokens == self.token_id).tolist()
        edges = np.cumsum([0, *(self._expansion(one).placeholders for one in pictures)]).tolist()
        if len(places) != edges[-1]:
            raise SnugpackError(f"the pictures take {edges[-1]:,} placeholders, but the text has {len(places):,}.")
        placed = tuple(
            Picture(places[first], places[end - 1] + 1, self._measure(one)[0], _absolute(one))
            for one, (first, end) in zip(pictures, pairwise(edges), strict=True)
        )
        columns = {name: np.zeros_like(path.tokens) for name in self._types}
        for name, types in self._types.items():
            for token, kind in types.items():
                columns[name][path.tokens == token] = kind
        return replace(path, columns={**path.columns, **columns}, pictures=placed)

    def inputs(self, picture: Picture) -> dict[str, Tensor]:
        """``pixel_values``, and whatever else the model has to know of the picture."""
        return _of_pictures(self._call(self.stock.image_token, [open_picture(picture.source, picture.digest)]))

    def stock_inputs(self, path: TokenPath) -> dict[str, Tensor]:
        """Return what the stock model takes beside ``input_ids``, for a batch of this one marked path."""
        types = {name: torch.tensor(path.columns[name])[None].long() for name in TYPES if name in path.columns}
        return types | join_inputs([self.inputs(picture) for picture in path.pictures])

    def _measure(self, source: str | bytes) -> tuple[str, Size]:
        if source not in self._measured:
            if len(self._measured) >= (_REMEMBERED if isinstance(source, str) else 16):
                self._measured.clear()
            self._measured[source] = measure_picture(source)
        return self._measured[source]

    def _expansion(self, source: str | bytes) -> _Expansion:
        """It depends on the picture's size alone, which saves resizing most pictures before training."""
        digest, size = self._measure(source)
        if size not in self._expansions:
            output = self._call(self.stock.image_token, [open_picture(source, digest)], offsets=True)
            offsets = output.get("text_replacement_offsets")
            if not offsets or len(offsets[0]) != 1:
                raise _unsupported(self.stock, "it does not tell what it puts in a placeholder's place")
            ids = output["input_ids"][0].tolist()
            if self.token_id not in ids:
                raise _unsupported(self.stock, "its placeholder is not the one in the model's configuration")
            for name in (name for name in TYPES if name in output):
                types = zip(ids, output[name][0].tolist(), strict=True)
                self._types.setdefault(name, {}).update((token, kind) for token, kind in types if kind)
            self._expansions[size] = _Expansion(offsets[0][0]["replacement"], ids.count(self.token_id))
        return self._expansions[size]

    def _check(self, prompt: str, pictures: Sequence[str | bytes], text: str) -> None:
        """The stock processor has to make the same of the whole prompt."""
        expected = self._call(prompt, [open_picture(one, self._measure(one)[0]) for one in pictures])
        ids = self.stock.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        same = ids == expected["input_ids"][0].tolist()
        # The usual inputs may be padded in another way, which the tower undoes.
        names = expected.keys() - {"input_ids", "attention_mask", *PICTURE_INPUTS}
        if same and names:
            actual = self.stock_inputs(self.mark(TokenPath(np.array(ids)), pictures))
            same = all(name in actual and np.array_equal(actual[name], expected[name]) for name in names)
        if not same:
            raise _unsupported(self.stock, "what it makes of a picture depends on the rest of the chat")

    def _call(self, text: str, images: list[Image.Image], *, offsets: bool = False) -> Any:
        options = {"return_text_replacement_offsets": True} if offsets else {}
        with _refusal(self.stock, images):
            return self.stock(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options)


def picture_tensors(picture: Picture, processor: PictureProcessor | None) -> Inputs:
    if isinstance(picture.source, Mapping):
        return picture.source
    assert processor is not None, "the task has read pictures, and has to give the objective its processor"
    return processor.inputs(picture)


def _of_pictures(output: Any) -> dict[str, Tensor]:
    return {name: torch.as_tensor(value) for name, value in output.items() if name not in _TEXT_INPUTS}


def _absolute(source: str | bytes) -> str | bytes:
    return source if isinstance(source, bytes) else os.path.abspath(source)


def _unsupported(stock: Any, reason: str) -> BadFile:
    return BadFile(
        f"snugpack cannot read pictures with {type(stock).__name__}: {reason}. Use snugpack.packed with your trainer."
    )


@contextmanager
def _refusal(stock: Any, images: list[Image.Image]) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
        raise SnugpackError(f"{type(stock).__name__} refuses a picture of {sizes} pixels: {error}") from None

"""The samples of ``task=diffusion``: checked images with tokenised captions."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ImageColor

from snugpack.data.images.folder import Photo, Rules, read_folder, refuse
from snugpack.data.images.pixels import Size
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Ids, Prompts
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe

_USUAL_SNAP = 8


@dataclass(frozen=True)
class Example:
    photo: Photo
    ids: Ids = ()
    draw: int = 0  # how often the image has already been used in this epoch

    @property
    def size(self) -> Size:
        return self.photo.frame.size

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class Examples:
    """A data set whose rows go round: row ``i + len`` is image ``i`` drawn again, with noise of its own."""

    rows: Sequence[Example]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.rows)

    def __getitem__(self, row: int) -> Example:
        draw, at = divmod(row, len(self.rows))
        return replace(self.rows[at], draw=draw)


def read_examples(
    recipe: Recipe, source: Pretrained | None, prompts: Prompts | None, seed: int
) -> tuple[Examples, Examples]:
    """The training images, and those held out."""
    data, rules = recipe.data, rules_for(recipe, source)
    if not data.train:
        raise SnugpackError("Set data.train to a folder of images.")

    def read(split: str) -> list[Example]:
        photos = read_folder(image_folders(data, split), rules, data.columns.text, data.encoding)
        return _captioned(photos, recipe, prompts) if prompts else [Example(photo) for photo in photos]

    train, held = read("train"), read("eval") if data.eval else []
    if data.eval_share:
        count = max(1, round(len(train) * data.eval_share))
        chosen = set(np.random.default_rng(seed).permutation(len(train))[:count].tolist())
        held = [train[at] for at in sorted(chosen)]
    # This also covers a data.eval folder inside data.train, and copies of a held-out file.
    digests = {example.photo.digest for example in held}
    kept = [example for example in train if example.photo.digest not in digests]
    if data.eval and not kept:
        say_once("data.eval holds the training images themselves, so its loss is not a held-out loss.")
        kept = train
    if not kept:
        raise SnugpackError(f"data.eval_share={data.eval_share} leaves none of {len(train)} image(s) to train on.")
    if twins := len(train) - len(kept) - (len(held) if data.eval_share else 0):
        say_once(f"{twins:,} image(s) in {data.name()} are also held out, and are left out of training.")
    return Examples(kept), Examples(held)


def image_folders(data: Data, split: str) -> list[Path]:
    folders = []
    for name in map(os.path.expanduser, data.paths(split)):
        matches = [] if os.path.exists(name) else sorted(filter(os.path.isdir, glob.glob(name)))
        folders += matches or [name]
    return list(map(Path, folders))


def rules_for(recipe: Recipe, source: Pretrained | None) -> Rules:
    snap = recipe.data.snap or (source.snap if source else _USUAL_SNAP)
    if source and source.vae_config is None and snap % source.snap:
        raise SnugpackError(f"data.snap={snap} must be a multiple of {source.snap} for {recipe.model.name}.")
    try:
        red, green, blue = ImageColor.getrgb(recipe.diffusion.background)[:3]
    except ValueError as error:
        raise SnugpackError(
            f"diffusion.background={recipe.diffusion.background} is not a colour, such as white or '#808080'."
        ) from error
    least = max(snap, source.least_side if source else 1)
    return Rules(snap=snap, max_pixels=recipe.data.max_pixels, least_side=least, background=(red, green, blue))


def _captioned(photos: list[Photo], recipe: Recipe, prompts: Prompts) -> list[Example]:
    token, too_long = recipe.diffusion.token, recipe.data.too_long
    default = recipe.diffusion.caption
    if default is None:
        default = f"a photo of {token}" if token else ""
        if bare := [photo for photo in photos if photo.caption is None]:
            say_once(
                f"{len(bare):,} image(s) have no caption, such as {bare[0].path}. Using diffusion.caption={default!r}."
            )
    photos = [replace(photo, caption=photo.caption or default) for photo in photos]

    if token and (without := [photo for photo in photos if not prompts.has_token(str(photo.caption))]):
        say_once(f"{len(without):,} caption(s) lack {token}, such as that of {without[0].path}. It is put in front.")
        fixed = {photo: replace(photo, caption=f"{token}, {photo.caption}".removesuffix(", ")) for photo in without}
        photos = [fixed.get(photo, photo) for photo in photos]

    lengths = {photo: max(map(len, prompts.words(str(photo.caption)))) for photo in photos}
    long = [photo for photo in photos if lengths[photo] > prompts.room]
    if too_long not in ("truncate", "drop") or (too_long == "drop" and len(long) == len(photos)):
        faults = [f"{photo.path} has a caption of {lengths[photo]:,} tokens" for photo in long]
        refuse(faults, f"The model reads {prompts.room}. Shorten them, or set data.too_long=truncate or drop.")
    if long:
        done = "dropped" if too_long == "drop" else "truncated"
        say_once(
            f"{len(long):,} caption(s) are over {prompts.room} tokens and are {done}, such as that of {long[0].path}."
        )
    kept = [photo for photo in photos if too_long != "drop" or lengths[photo] <= prompts.room]
    examples = [Example(photo, prompts.ids(str(photo.caption))) for photo in kept]
    if token:
        cut = [example.photo.path for example in examples if min(map(min, example.ids)) >= 0]
        refuse([f"{path} loses {token} when its caption is truncated" for path in cut], "Put the word earlier.")
    return examples

"""A recipe's folders into the samples of an epoch, and those held out."""

import glob
import json
import os
from dataclasses import replace
from hashlib import sha256
from itertools import cycle, islice
from math import prod
from pathlib import Path

from PIL import ImageColor

from snugpack.data.files.splits import role_of
from snugpack.data.held_out import hold_out
from snugpack.data.samples import Facts, Splits
from snugpack.diffusion.captions import captioned
from snugpack.diffusion.examples import Example, Examples
from snugpack.diffusion.images import kohya
from snugpack.diffusion.images.folder import Photo, Rules, files_in, number_copies, read_folder
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.vision.pixels import SUFFIXES

_USUAL_SNAP = 8
_MOST_REPEATED = 1_000_000  # samples that repeats may add to an epoch


def read_examples(recipe: Recipe, source: Pretrained | None, prompts: Prompts | None, seed: int) -> Splits:
    """Return the samples of an epoch, with repeats and regularisation images, and the images that are held out."""
    data, rules = recipe.data, rules_for(recipe, source)
    if not data.train:
        raise SnugpackError("Set data.train to a folder of images.")
    counted, prior_folders = has_repeats(data), regularisation_folders(data)
    apart = [Path(os.path.abspath(folder)) for folder in (*prior_folders, *_other_splits(data))]

    def for_training(files: list[Path]) -> list[Path]:
        files = [path for path in files if not any(map(Path(os.path.abspath(path)).is_relative_to, apart))]
        return kohya.in_counted_folders(files) if counted else files

    def read(folders: list[Path], split: str) -> list[Example]:
        photos = read_folder(
            folders, rules, data.columns.text, data.encoding, for_training if split == "train" else list
        )
        if split == "prior" or (counted and (data.folders or recipe.diffusion.caption is None)):
            photos = [replace(photo, caption=photo.caption or kohya.caption(photo.path)) for photo in photos]
        if prompts is None:
            return [Example(photo, prior=split == "prior") for photo in photos]
        return captioned(photos, recipe, prompts, prior=split == "prior")

    train = read(image_folders(data.paths("train")), "train")
    train, held = _apart(train, read(image_folders(data.paths("eval")), "eval") if data.eval else [], data, seed)
    if counted:
        train = _repeated(train)
    if prior_folders:
        train += _matched(read(prior_folders, "prior"), len(train), {example.photo.digest for example in held})
    elif recipe.diffusion.prior_loss_weight != 1:
        raise SnugpackError("diffusion.prior_loss_weight needs regularisation images. Set data.regularisation.")
    if counted or prior_folders:  # A repeat is one more copy of the file, and so has noise of its own.
        train.sort(key=lambda example: (example.photo.digest, example.caption, example.prior))
        photos: list[Photo] = number_copies(example.photo for example in train)
        train = [replace(example, photo=photo) for example, photo in zip(train, photos, strict=True)]
    examples = Examples(train)
    examples.facts = Facts(content=_content(train))
    return Splits(examples, {"": Examples(held)} if held else {})


def _content(examples: list[Example]) -> str:
    """Checkpoints store this hash, so it never changes."""
    rows = []
    for example in examples:
        row = [example.photo.digest, example.photo.caption]
        rows.append([*row, True] if example.prior else row)
    return sha256(json.dumps(rows).encode()).hexdigest()


def image_folders(names: list[str]) -> list[Path]:
    folders = []
    for name in map(os.path.expanduser, names):
        matches = [] if os.path.exists(name) else sorted(filter(os.path.isdir, glob.glob(name)))
        folders += matches or [name]
    return list(map(Path, folders))


def has_repeats(data: Data) -> bool:
    """Whether the names of the training folders give their images' repeats."""
    if data.folders:
        return data.folders == "kohya"
    apart = [Path(os.path.abspath(folder)) for folder in regularisation_folders(data)]
    files = (file for folder in image_folders(data.paths("train")) for file in files_in(folder))
    images = {file.parent: file for file in files if file.suffix.lower() in SUFFIXES}.values()
    return kohya.is_laid_out(one for one in images if not any(map(Path(os.path.abspath(one)).is_relative_to, apart)))


def regularisation_folders(data: Data) -> list[Path]:
    """Return those that are named, and any ``reg`` in ``data.train``; or without either, one beside it."""
    given, train = data.regularisation or [], image_folders(data.paths("train"))
    folders = image_folders([given] if isinstance(given, str) else given)
    if data.folders == "plain":
        return folders
    folders = folders + [one for folder in train for one in kohya.regularisation_folders(folder)]
    if not folders and data.regularisation is None:
        folders = [one for folder in train for one in kohya.regularisation_beside(folder)]
    return list({os.path.abspath(folder): folder for folder in folders}.values())


def _other_splits(data: Data) -> list[Path]:
    """Return the subfolders such as ``test`` that lie beside a ``train``."""
    found = []
    for folder in image_folders(data.paths("train")) if data.folders != "plain" and not data.every_file else ():
        roles = {path: role_of(path.name) for path in folder.glob("*/")}
        if "train" in roles.values():
            found += [path for path, role in roles.items() if role == "eval"]
    return found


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
    recipe.data.check_area(prod(source.trained_at) if source and source.trained_at else 0)
    least = max(snap, source.least_side if source else 1)
    return Rules(snap=snap, max_pixels=recipe.data.max_pixels, least_side=least, background=(red, green, blue))


def _apart(train: list[Example], held: list[Example], data: Data, seed: int) -> tuple[list[Example], list[Example]]:
    """Return the training images without any that is held out, and those that are."""
    if data.eval_share:
        held = list(hold_out(Examples(train), data, seed)[1][""])
    # This also covers a data.eval folder inside data.train, and copies of a held-out file.
    digests = {example.photo.digest for example in held}
    kept = [example for example in train if example.photo.digest not in digests]
    if data.eval and not kept:
        say_once("data.eval holds the training images themselves, so its loss is not a held-out loss.")
        kept = train
    if not kept:
        raise SnugpackError(f"data.eval_share={data.eval_share} leaves none of {len(train)} image(s) to train on.")
    twins = len(train) - len(kept) - (len(held) if data.eval_share else 0)
    if twins:
        say_once(f"{twins:,} image(s) in {data.name()} are also held out, and are left out of training.")
    return kept, held


def _repeated(examples: list[Example]) -> list[Example]:
    """Return every image's first use, then the second of those that have one, and so on."""
    counts = [1 if (count := kohya.repeats(example.photo.path)) is None else count for example in examples]
    if sum(counts) - len(counts) > _MOST_REPEATED:
        folder = examples[counts.index(max(counts))].photo.path.parent
        raise SnugpackError(
            f"{folder} asks for {max(counts):,} repeats. "
            f"In all, repeats may add {_MOST_REPEATED:,} samples to an epoch. Rename it."
        )
    return [examples[at] for _, at in sorted((use, at) for at, count in enumerate(counts) for use in range(count))]


def _matched(prior: list[Example], count: int, held: set[str]) -> list[Example]:
    """Return as many regularisation samples as training samples, by going round them."""
    chosen = list(islice(cycle(_repeated([each for each in prior if each.photo.digest not in held])), count))
    unused = len(prior) - len({example.photo for example in chosen})
    if unused:
        say_once(
            f"{unused:,} of {len(prior):,} regularisation image(s) are not used, since an epoch takes no more of them "
            f"than its {count:,} training samples, and none that is held out. More repeats would use more."
        )
    return chosen

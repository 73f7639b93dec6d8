"""Folders laid out for kohya's sd-scripts: ``img/10_zwx cat`` and ``reg/1_cat``."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from snugpack.diffusion.images import captions
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.vision import pixels

_NAME = re.compile(r"([0-9]{1,18})(?:_(.*))?", re.DOTALL)
_LIKELY = re.compile(r"[1-9][0-9]{0,2}_(?!p(x|ixels?)?$).*[^\W\d_].*")  # unlike 01_intro, 2024_holiday and 512_px
_TRAINING = re.compile(r"(train(ing)?|instance)([-_ ]?(images?|imgs?|data|dir))?|images?|imgs?", re.IGNORECASE)
_OUTPUTS = {"model", "models", "log", "logs", "output", "sample", "samples"}  # which kohya's scripts write to
_REGULARISATION = re.compile(r"(reg|regulari[sz]ation|class(?=[-_ ]))([-_ ]?(images?|imgs?|data|dir))?", re.IGNORECASE)


def repeats(image: Path) -> int | None:
    """Return what the name of the image's folder says, if it is of that form."""
    match = _NAME.fullmatch(_folder_name(image))
    return int(match[1]) if match else None


def caption(image: Path) -> str | None:
    match = _NAME.fullmatch(_folder_name(image))
    return " ".join(((match and match[2]) or "").split()) or None


def in_counted_folders(files: Sequence[Path]) -> list[Path]:
    """Like kohya's scripts, take only what lies directly in a folder with one repeat or more."""
    images = [path for path in files if path.suffix.lower() in pixels.SUFFIXES]
    outside = [path for path in images if not repeats(path)]
    if outside and len(outside) == len(images):
        raise SnugpackError(
            f"data.folders=kohya reads folders named REPEATS_CAPTION, such as '10_zwx cat', and {outside[0].parent} is "
            "not one. Move the images into such a folder, or set data.folders=plain."
        )
    if outside:
        say_once(
            f"{len(outside):,} image(s) are not directly in a folder with repeats, such as '10_zwx cat', and are left "
            f"out, such as {outside[0]}."
        )
    return [path for path in files if repeats(path) or captions.is_metadata(path)]


def regularisation_folders(parent: Path) -> list[Path]:
    """Return the folders in ``parent`` that are named like ``reg`` and hold any image."""
    named = (path for path in sorted(parent.glob("*")) if _REGULARISATION.fullmatch(path.name))
    return [path for path in named if any(file.suffix.lower() in pixels.SUFFIXES for file in path.rglob("*"))]


def is_laid_out(images: Iterable[Path]) -> bool:
    """Whether these training images' folders are named for their repeats. Stop if that cannot be told."""
    folders = {_folder_name(path): path for path in images}
    likely = sorted(name for name in folders if _LIKELY.fullmatch(name))
    if not likely:
        return False
    numbers = sorted(repeats(folders[name]) or 0 for name in likely)
    are_in_order = len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1))
    others = [path for path in folders.values() if repeats(path) is None and _OUTPUTS.isdisjoint(path.parts[-3:-1])]
    if are_in_order or others:
        raise SnugpackError(
            f"The number in {folders[likely[-1]].parent} may be its images' repeats, as for kohya's scripts. "
            "Set data.folders=kohya if so, or data.folders=plain if not."
        )
    return True


def regularisation_beside(folder: Path) -> list[Path]:
    """Return the folders named like ``reg`` beside one that is named like ``img``."""
    absolute = Path(os.path.abspath(folder))
    if _LIKELY.fullmatch(absolute.name):  # one of the folders in it
        absolute = absolute.parent
    return regularisation_folders(absolute.parent) if _TRAINING.fullmatch(absolute.name) else []


def _folder_name(image: Path) -> str:
    return os.path.basename(os.path.abspath(image.parent))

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
_LIKELY = re.compile(r"[1-9][0-9]{0,2}_.*[^\W\d_].*")  # unlike 01_intro and 2024_holiday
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
            "not one. Move the images into such a folder, or remove data.folders."
        )
    if outside:
        say_once(
            f"{len(outside):,} image(s) are not directly in a folder with repeats, such as '10_zwx cat', and are left "
            f"out, such as {outside[0]}."
        )
    return [path for path in files if repeats(path) or path.name.lower() in captions.METADATA]


def regularisation_folders(parent: Path) -> list[Path]:
    """Return the folders in ``parent`` that are named like ``reg`` and hold any image."""
    named = (path for path in sorted(parent.glob("*")) if _REGULARISATION.fullmatch(path.name))
    return [path for path in named if any(file.suffix.lower() in pixels.SUFFIXES for file in path.rglob("*"))]


def suggest(images: Iterable[Path]) -> None:
    likely = min((path.parent for path in images if _LIKELY.fullmatch(_folder_name(path))), default=None)
    if likely:
        say_once(
            f"{likely} is named as for kohya's scripts, but its images are used once in an epoch. Set "
            "data.folders=kohya to take repeats and captions from such names, or data.folders=plain to ignore them."
        )


def _folder_name(image: Path) -> str:
    return os.path.basename(os.path.abspath(image.parent))

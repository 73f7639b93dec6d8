"""Pictures that trainers, editors and file managers keep beside the real ones."""

import re
from collections.abc import Container, Sequence
from pathlib import Path

_LABEL = re.compile(r".*-(mask|cond)label")  # OneTrainer's
_DERIVED = re.compile(r"(.+)[-_.](mask|thumb|thumbnail|preview)")
_FOLDERS = {"mask", "masks", "thumbs", "thumbnails", "previews"}


def find_strays(images: Sequence[Path], captioned: Container[Path]) -> list[Path]:
    """Hidden pictures, masks and thumbnails. One that has a caption of its own is a sample whatever its name."""
    beside = {(path.parent, name.lower()) for path in images for name in (path.stem, path.name)}
    outside = {path.stem.lower() for path in images if path.parent.name.lower() not in _FOLDERS}

    def is_stray(path: Path) -> bool:
        stem = path.stem.lower()
        derived = _DERIVED.fullmatch(stem)
        if path.parent.name.lower() in _FOLDERS and (derived[1] if derived else stem) in outside:
            return True
        return bool(stem.startswith(".") or _LABEL.fullmatch(stem) or (derived and (path.parent, derived[1]) in beside))

    return [path for path in images if path not in captioned and is_stray(path)]

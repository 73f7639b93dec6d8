"""Find, check and bucket the images of a folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count
from pathlib import Path

from PIL import Image

from snugpack.diffusion.images import captions
from snugpack.diffusion.images.strays import find_strays
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.vision import pixels
from snugpack.vision.allowance import FILE_BYTES
from snugpack.vision.pixels import Colour, Frame, Size

_CLUTTER = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
_UNREADABLE = {".heic", ".heif", ".jxl"}
_MOST_NAMED = 20


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What is done to every image."""

    snap: int
    max_pixels: int | None = None
    least_side: int = 1
    background: Colour = (255, 255, 255)


@dataclass(frozen=True, kw_only=True)
class Photo:
    """An image file that has been checked. Its content identifies it, never its name or its place in the folder."""

    path: Path
    digest: str
    frame: Frame
    background: Colour
    caption: str | None = None
    copy: int = 0  # tells files of equal content apart

    def render(self, within: Size | None = None) -> Image.Image:
        """With ``within``, return a thumbnail."""
        try:
            with _content(self.path) as content:
                if sha256(content).hexdigest() != self.digest:
                    raise SnugpackError("has changed since it was checked. Start again")
                return pixels.render(content, self.frame, self.background, within)
        except SnugpackError as error:
            raise SnugpackError(f"{self.path} {error}.") from error


def read_folder(
    folder: Path | Sequence[Path],
    rules: Rules,
    caption_column: str | None = None,
    encoding: str = "utf-8",
    select: Callable[[list[Path]], list[Path]] = list,
) -> list[Photo]:
    """Return the images in and below one folder or several, in an order that renaming them does not change.

    ``select`` is given all the files, and returns those to read.
    """
    folders = [folder] if isinstance(folder, Path) else folder
    files = select(sorted({file for one in folders for file in files_in(one)}))
    images = [path for path in files if path.suffix.lower() in pixels.SUFFIXES | _UNREADABLE]
    others = sorted(set(files) - set(images))
    texts = captions.read_captions(images, others, caption_column, encoding) if images else {}
    strays = find_strays(images, texts)
    if strays:
        say_once(
            f"{len(strays):,} image(s) look like masks, thumbnails or hidden files and are left out, such as "
            f"{strays[0]}. To train on one, give it a caption or another name."
        )
    images = sorted(set(images) - set(strays))
    if not images:
        raise SnugpackError(
            f"{', '.join(map(str, folders))} holds no images. These are read: {' '.join(sorted(pixels.SUFFIXES))}."
        )
    skipped = [p for p in others if p.suffix.lower() not in captions.SUFFIXES and not captions.is_metadata(p)]
    if skipped:
        kinds = Counter(path.suffix.lower() or path.name for path in skipped).most_common(_MOST_NAMED)
        say_once(
            f"{len(skipped):,} file(s) are neither images nor captions and are left out "
            f"({', '.join(f'{number:,} {kind}' for kind, number in kinds)}), such as {skipped[0]}."
        )

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        checked = list(pool.map(lambda path: _check(path, rules), images))
    refuse([fault for fault in checked if isinstance(fault, str)], "Mend or move them; nothing has been changed.")

    photos = [replace(photo, caption=texts.get(photo.path)) for photo in checked if isinstance(photo, Photo)]
    return number_copies(sorted(photos, key=lambda photo: (photo.digest, photo.caption or "")))


def number_copies(photos: Iterable[Photo]) -> list[Photo]:
    copies: defaultdict[str, Iterator[int]] = defaultdict(count)
    return [replace(photo, copy=next(copies[photo.digest])) for photo in photos]


def refuse(faults: Sequence[str], remedy: str) -> None:
    """Name all the files at fault in one message, so that they can be mended in one go."""
    if faults:
        lines = list(faults[:_MOST_NAMED])
        if len(faults) > _MOST_NAMED:
            lines.append(f"and {len(faults) - _MOST_NAMED:,} more")
        listed = "".join(f"\n  {line}" for line in lines)
        raise SnugpackError(f"{len(faults):,} image(s) cannot be used:{listed}\n{remedy}")


def files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise SnugpackError(f"{folder} is not a folder. task=diffusion reads a folder of images.")

    def fail(error: OSError) -> None:
        raise SnugpackError(f"{error.filename} cannot be read: {error.strerror}.")

    files, visited = [], set()
    for parent, children, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith(".") and name.lower() not in _CLUTTER)
        files += [Path(parent, name) for name in names if not name.startswith("._") and name.lower() not in _CLUTTER]
    return sorted(files)


@contextmanager
def _content(path: Path) -> Iterator[bytes]:
    try:
        if not path.is_file():
            raise SnugpackError("is missing, or a broken link")
        size = path.stat().st_size
        if size > pixels.MOST_BYTES:
            raise SnugpackError(f"is over the limit of {pixels.MOST_BYTES >> 30} GiB")
        with FILE_BYTES.taking(size):
            yield path.read_bytes()
    except OSError as error:
        raise SnugpackError(f"cannot be read ({error.strerror})") from error


def _check(path: Path, rules: Rules) -> Photo | str:
    """Return the image, or what is wrong with it."""
    if path.suffix.lower() in _UNREADABLE:
        return f"{path} is in a format that is not read; convert it to PNG or JPEG"
    try:
        with _content(path) as content:
            framed = pixels.frame(pixels.measure(content), rules.snap, rules.max_pixels)
            digest = sha256(content).hexdigest()
    except SnugpackError as error:
        return f"{path} {error}"
    if min(framed.size) < rules.least_side:
        least = -(-rules.least_side // rules.snap) * rules.snap
        scaled = " and {}x{} under data.max_pixels".format(*framed.scaled) if framed.scaled != framed.source else ""
        return "{} is too small: {}x{}{}, where a side needs {} pixels".format(path, *framed.source, scaled, least)
    return Photo(path=path, digest=digest, frame=framed, background=rules.background)

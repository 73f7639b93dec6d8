"""The pictures of a store: which there are, and where in its paths they stand."""

import json
from array import array
from pathlib import Path

import numpy as np

from snugpack.errors import SnugpackError
from snugpack.plan.sample import Picture
from snugpack.vision.files import content_digest

_TABLE, _PLACES = "pictures.json", "pictures"


class PictureWriter:
    """Files stay where they are. A picture that came as bytes is written beside the tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers: dict[tuple[str, str], int] = {}
        self._places = array("q")

    def add(self, path: int, picture: Picture) -> None:
        file = picture.source if isinstance(picture.source, str) else f"{picture.digest}.picture"
        if isinstance(picture.source, bytes) and (file, picture.digest) not in self._numbers:
            (self.folder / file).write_bytes(picture.source)
        number = self._numbers.setdefault((file, picture.digest), len(self._numbers))
        self._places.extend((path, picture.start, picture.end, number))

    def close(self) -> int:
        """Return the number of distinct pictures."""
        if self._numbers:
            (self.folder / _TABLE).write_text(json.dumps(list(self._numbers)))
            (self.folder / _PLACES).write_bytes(self._places.tobytes())
        return len({digest for _, digest in self._numbers})


class PictureTable:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[list[str]] = json.loads((folder / _TABLE).read_text())
        self._places = np.fromfile(folder / _PLACES, np.int64).reshape(-1, 4)  # path, start, end, number
        self._paths = self._places[:, 0].copy()

    def of(self, path: int) -> tuple[Picture, ...]:
        places = self._places[slice(*np.searchsorted(self._paths, [path, path + 1]))].tolist()
        files = (self._files[number] for *_, number in places)
        return tuple(
            Picture(start, end, digest, str(self.folder / file))
            for (_, start, end, _), (file, digest) in zip(places, files, strict=True)
        )

    def extremes(self) -> list[int]:
        """Return a path with the smallest picture, and one with the largest."""
        sizes = self._places[:, 2] - self._places[:, 1]
        return self._paths[[sizes.argmin(), sizes.argmax()]].tolist()

    def content(self) -> bytes:
        return self._places.tobytes() + "".join(digest for _, digest in self._files).encode()

    def changes(self) -> list[tuple[str, str]]:
        """Return the files that are not as they were, with what they are instead."""
        states = ((file, _state(str(self.folder / file)), digest) for file, digest in self._files)
        return [(file, state) for file, state, digest in states if state != digest]


def _state(file: str) -> str:
    try:
        return content_digest(file)
    except SnugpackError as error:
        return str(error)

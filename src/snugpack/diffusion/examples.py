"""The samples of ``task=diffusion``: checked images with tokenised captions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from snugpack.data.images.folder import Photo
from snugpack.data.images.pixels import Size
from snugpack.diffusion.prompts import Ids


@dataclass(frozen=True)
class Example:
    photo: Photo
    ids: Ids = ()
    draw: int = 0  # how often the image has already been used in this epoch
    prior: bool = False  # whether it is a regularisation image
    prefixed: bool = False  # whether the new word was put in front of its caption

    @property
    def caption(self) -> str:
        return self.photo.caption or ""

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

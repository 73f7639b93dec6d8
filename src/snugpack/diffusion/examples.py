"""The samples of ``task=diffusion``: checked images with tokenised captions."""

from dataclasses import dataclass, replace

from snugpack.data.samples import InMemory
from snugpack.diffusion.images.folder import Photo
from snugpack.diffusion.prompts import Ids
from snugpack.vision.pixels import Size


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


class Examples(InMemory[Example]):
    """A data set whose rows go round: row ``i + len`` is image ``i`` drawn again, with noise of its own."""

    counted_as = "image(s)"

    def __getitem__(self, index: int) -> Example:
        draw, at = divmod(index, len(self.rows))
        return replace(self.rows[at], draw=draw)

    def where(self, index: int) -> str:
        return str(self[index].photo.path)

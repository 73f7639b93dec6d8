"""What only ``task=diffusion`` can be told."""

from dataclasses import dataclass, field
from typing import Literal

from snugpack.errors import SnugpackError


@dataclass(frozen=True, kw_only=True)
class Pictures:
    """The pictures that are drawn as training goes."""

    count: int = 4  # 0 draws none
    prompts: list[str] | None = None  # captions of the training images
    steps: int = 25
    guidance: float = 7.0

    def __post_init__(self) -> None:
        if self.count < 0 or not 1 <= self.steps <= 1000:
            raise SnugpackError("diffusion.pictures.count must be 0 or more, and diffusion.pictures.steps 1 to 1000.")


@dataclass(frozen=True, kw_only=True)
class Diffusion:
    token: str | None = None  # the word that textual inversion learns
    vectors: int = 1  # how many embeddings stand for it
    init_text: str = "object"  # the words they start from
    caption: str | None = None  # for images that have none
    leftovers: Literal["mix", "resample"] = "mix"
    background: str = "white"  # what shows through transparent pixels
    pictures: Pictures = field(default_factory=Pictures)

    def __post_init__(self) -> None:
        if self.token is not None and self.token.split() != [self.token]:
            raise SnugpackError(f"diffusion.token={self.token!r} must be one word, such as '<my-cat>'.")
        if not 1 <= self.vectors <= 75:
            raise SnugpackError(f"diffusion.vectors={self.vectors} must be 1 to 75.")
        if self.vectors > 1 and self.token is None:
            raise SnugpackError("diffusion.vectors is for textual inversion. Set diffusion.token, the word to learn.")
        if not self.init_text.strip():
            raise SnugpackError("diffusion.init_text is empty. Give a word near to what the images show, such as cat.")

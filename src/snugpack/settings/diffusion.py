"""What only ``task=diffusion`` can be told."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from snugpack.errors import SnugpackError
from snugpack.settings.values import Probability

MOST_TOKENS = 1500  # of a caption or a prompt
_ABOVE_ZERO = Field(gt=0, description="To switch it off, leave it out.")


def parse_size(text: str) -> tuple[int, int] | None:
    """Return the width and height in ``512x768``."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX*\u00d7]\s*([0-9]{1,9})\s*", text)
    return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True, kw_only=True)
class Pictures:
    """The pictures that are drawn as training goes."""

    count: NonNegativeInt = 4  # 0 draws none
    prompts: list[str] | None = None  # captions of the training images
    steps: Annotated[int, Field(ge=1, le=1000)] = 25
    guidance: float = 7.0


@dataclass(frozen=True, kw_only=True)
class Diffusion:
    token: str | None = None  # the word that textual inversion learns
    vectors: Annotated[int, Field(ge=1, le=75)] = 1  # how many embeddings stand for it
    init_text: str = "object"  # the words they start from
    embedding: str | None = None  # or the file that they go on from
    caption: str | None = None  # for images that have none
    leftovers: Literal["mix", "resample"] = "mix"
    background: str = "white"  # what shows through transparent pixels
    prediction: Literal["epsilon", "v_prediction"] | None = None  # what the model says of itself
    zero_terminal_snr: bool | None = None  # likewise
    # These have the names and the meanings of the flags of kohya's sd-scripts.
    max_token_length: Annotated[int, Field(ge=1, le=MOST_TOKENS)] | None = None  # what the text encoder reads at once
    shuffle_caption: bool = False
    keep_tokens: NonNegativeInt = 0  # tags, not tokens, that shuffling leaves in front
    caption_dropout_rate: Probability = 0.0
    clip_skip: Annotated[int, _ABOVE_ZERO] | None = None  # 1 is the last layer
    min_snr_gamma: Annotated[float, _ABOVE_ZERO] | None = None
    noise_offset: NonNegativeFloat = 0.0
    prior_loss_weight: NonNegativeFloat = 1.0
    text_encoder_lr: NonNegativeFloat | None = None  # training.learning_rate
    pictures: Pictures = field(default_factory=Pictures)

    def __post_init__(self) -> None:
        if self.token is not None and self.token.split() != [self.token]:
            raise SnugpackError(f"diffusion.token={self.token!r} must be one word, such as '<my-cat>'.")
        if self.vectors > 1 and self.token is None:
            raise SnugpackError("diffusion.vectors is for textual inversion. Set diffusion.token, the word to learn.")
        if not self.init_text.strip():
            raise SnugpackError("diffusion.init_text is empty. Give a word near to what the images show, such as cat.")
        if self.embedding and self.token is None:
            raise SnugpackError("diffusion.embedding needs diffusion.token, the word that stands for it in captions.")
        if self.keep_tokens and not self.shuffle_caption:
            raise SnugpackError("diffusion.keep_tokens is for shuffled tags. Set diffusion.shuffle_caption=true.")

    def given(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults."""
        usual = vars(Diffusion())
        return {name: value for name, value in vars(self).items() if value != usual[name]}

"""What only ``task=diffusion`` can be told."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from snugpack.errors import SnugpackError

MOST_TOKENS = 1500  # of a caption or a prompt


def parse_size(text: str) -> tuple[int, int] | None:
    """The width and height in ``512x768``."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX*\u00d7]\s*([0-9]{1,9})\s*", text)
    return (int(match[1]), int(match[2])) if match else None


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
    embedding: str | None = None  # or the file that they go on from
    caption: str | None = None  # for images that have none
    leftovers: Literal["mix", "resample"] = "mix"
    background: str = "white"  # what shows through transparent pixels
    prediction: Literal["epsilon", "v_prediction"] | None = None  # what the model says of itself
    zero_terminal_snr: bool | None = None  # likewise
    # These have the names and the meanings of the flags of kohya's sd-scripts.
    max_token_length: int | None = None  # what the text encoder reads at once
    shuffle_caption: bool = False
    keep_tokens: int = 0  # tags, not tokens, that shuffling leaves in front
    caption_dropout_rate: float = 0.0
    clip_skip: int | None = None  # 1 is the last layer
    min_snr_gamma: float | None = None
    noise_offset: float = 0.0
    prior_loss_weight: float = 1.0
    text_encoder_lr: float | None = None  # training.learning_rate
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
        if self.embedding and self.token is None:
            raise SnugpackError("diffusion.embedding needs diffusion.token, the word that stands for it in captions.")
        if self.keep_tokens and not self.shuffle_caption:
            raise SnugpackError("diffusion.keep_tokens is for shuffled tags. Set diffusion.shuffle_caption=true.")
        if self.max_token_length is not None and not 1 <= self.max_token_length <= MOST_TOKENS:
            raise SnugpackError(f"diffusion.max_token_length={self.max_token_length} must be 1 to {MOST_TOKENS:,}.")
        if not 0 <= self.caption_dropout_rate <= 1:
            raise SnugpackError(f"diffusion.caption_dropout_rate={self.caption_dropout_rate} must be 0 to 1.")
        for name in "keep_tokens", "noise_offset", "prior_loss_weight", "text_encoder_lr":
            if (getattr(self, name) or 0) < 0:
                raise SnugpackError(f"diffusion.{name}={getattr(self, name)} must be 0 or more.")
        for name in "clip_skip", "min_snr_gamma":
            if (value := getattr(self, name)) is not None and value <= 0:
                raise SnugpackError(f"diffusion.{name}={value} must be above 0. To switch it off, leave it out.")

    def given(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        usual = vars(Diffusion())
        return {name: value for name, value in vars(self).items() if value != usual[name]}

"""How documentation is compressed, and what the ``gist`` commands work on."""

from dataclasses import dataclass
from typing import Literal

from snugpack.errors import SnugpackError

GistMode = Literal["off", "gist", "slots", "hd", "blind"]

MOST_GISTS = 1024


@dataclass(frozen=True, kw_only=True)
class Gist:
    mode: GistMode | None = None  # the checkpoint's; hd for a model that has none
    k: int | None = None  # gists in the modes gist and blind: the checkpoint's, or 0, which means one for each slot
    keep_names: bool | None = None  # the checkpoint's; false for a model that has none
    reconstruct: float = 0.0  # the chance that a sample also rewrites its documentation
    toy: bool = False  # without data, use a small generated task
    eval_on_test: bool = False
    eval_samples: int | None = None  # all
    predictions: str | None = None  # beside the checkpoint
    tools: str | None = None
    file: str | None = None
    bad_tools: Literal["error", "skip"] = "error"
    constrain: bool | None = None  # true, except in scoring a model without names, which is done as in the paper
    function: str | None = None
    offer: str | list[str] | None = None  # all the file's tools
    dialogue: str | None = None

    def __post_init__(self) -> None:
        if self.k is not None and not 0 <= self.k <= MOST_GISTS:
            raise SnugpackError(f"gist.k={self.k} must be from 0 (one gist for each slot) to {MOST_GISTS:,}.")
        if not 0 <= self.reconstruct <= 1:
            raise SnugpackError(f"gist.reconstruct={self.reconstruct} is a probability, so it must be from 0 to 1.")
        if self.eval_samples is not None and self.eval_samples < 1:
            raise SnugpackError(f"gist.eval_samples={self.eval_samples} must be 1 or more.")

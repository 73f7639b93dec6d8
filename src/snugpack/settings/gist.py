"""How documentation is compressed, and what the ``gist`` commands work on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from snugpack.settings.values import Count, Probability

GistMode = Literal["off", "gist", "slots", "hd", "blind"]

MOST_GISTS = 1024


@dataclass(frozen=True, kw_only=True)
class Gist:
    mode: GistMode | None = None  # the checkpoint's; hd for a model that has none
    # The gists in the modes gist and blind: the checkpoint's, or 0.
    k: Annotated[int, Field(ge=0, le=MOST_GISTS, description="0 gives one gist for each slot.")] | None = None
    keep_names: bool | None = None  # the checkpoint's; false for a model that has none
    reconstruct: Probability = 0.0  # the chance that a sample also rewrites its documentation
    toy: bool = False  # without data, use a small generated task
    eval_on_test: bool = False
    eval_samples: Count | None = None  # all
    predictions: str | None = None  # beside the checkpoint
    tools: str | None = None
    share: Annotated[float, Field(gt=0, le=1)] = 0.2  # of the tokens of its JSON, that a tool gets from gist learn
    file: str | None = None
    bad_tools: Literal["error", "skip"] = "error"
    constrain: bool | None = None  # true, except in scoring a model without names, which is done as in the paper
    function: str | None = None
    offer: str | list[str] | None = None  # all the file's tools
    dialogue: str | None = None

"""One call to learn or to score, whichever kind of file it came from."""

from dataclasses import dataclass
from typing import Any

from snugpack.gist.data.documentation import Documentation
from snugpack.gist.data.signature import Signature


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Case:
    uid: str
    where: str  # as in "train.json, row 812"
    documentation: Documentation
    signature: Signature
    dialogue: str
    answer: str
    forms: dict[str, list[Any]]  # what counts as right for each argument, by its real name
    group: int | None = None  # for its row's value in data.split_by
    service: str | None = None
    seen: bool | None = None  # whether the service is among those of training

"""What ``snugpack pack`` writes. The length of a pack is ``data.max_length``."""

from dataclasses import dataclass
from typing import Literal

from snugpack.settings.values import Count

Algorithm = Literal["best", "bfd", "spfhp", "lpfhp", "nnlshp"]


@dataclass(frozen=True, kw_only=True)
class Pack:
    out: str | None = None  # packs.parquet, in training.output_dir if that is set
    algorithm: Algorithm = "best"
    max_per_pack: Count | None = None
    pad: bool = False  # fill every row to the full length

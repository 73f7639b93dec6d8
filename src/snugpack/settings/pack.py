"""What ``snugpack pack`` writes. The length of a pack is ``data.max_length``."""

from dataclasses import dataclass
from typing import Literal

from snugpack.errors import SnugpackError

Algorithm = Literal["best", "bfd", "spfhp", "lpfhp", "nnlshp"]


@dataclass(frozen=True, kw_only=True)
class Pack:
    out: str | None = None  # packs.parquet, in training.output_dir if that is set
    algorithm: Algorithm = "best"
    max_per_pack: int | None = None
    pad: bool = False  # fill every row to the full length

    def __post_init__(self) -> None:
        if self.max_per_pack is not None and self.max_per_pack < 1:
            raise SnugpackError(f"pack.max_per_pack={self.max_per_pack} must be 1 or more.")

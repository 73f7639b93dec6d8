"""Masked language modelling."""

from dataclasses import dataclass

from snugpack.errors import SnugpackError


@dataclass(frozen=True, kw_only=True)
class Mlm:
    probability: float = 0.15  # that a token is chosen

    def __post_init__(self) -> None:
        if not 0 < self.probability <= 1:
            raise SnugpackError(f"mlm.probability={self.probability} must be above 0 and at most 1.")

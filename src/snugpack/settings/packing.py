"""How a step is computed."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from snugpack.errors import SnugpackError

Mode = Literal["auto", "tree", "flat", "off"]
Order = Literal["trainer", "grouped"]
Weighting = Literal["token", "sample"]


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a step is computed. Only ``order`` and ``weighting`` change what is learned.

    Attributes:
        mode: ``tree`` computes shared prefixes once, ``flat`` only removes padding, ``off`` pads, and ``auto``
            shares where that pays.
        budget: The most tokens (pixels, for images) in one pass. ``None`` chooses it from free memory.
        order: ``trainer`` keeps the stock sampler; ``grouped`` puts samples that share a prefix into one step.
        weighting: Whether every ``token`` or every ``sample`` of a step weighs the same. ``None`` is the task's own.
    """

    mode: Mode = "auto"
    budget: int | None = None
    order: Order = "trainer"
    weighting: Weighting | None = None

    def __post_init__(self) -> None:
        for name, choices in ("mode", get_args(Mode)), ("order", get_args(Order)), ("weighting", get_args(Weighting)):
            value = getattr(self, name)
            if value not in choices and (name, value) != ("weighting", None):
                raise SnugpackError(f"packing.{name}={value!r} is not one of {', '.join(choices)}.")
        budget: object = self.budget
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Integral) or int(budget) < 1):
            raise SnugpackError(f"packing.budget={self.budget!r} must be a whole number, 1 or more.")

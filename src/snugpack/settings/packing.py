"""How a step is computed."""

from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Literal

from snugpack.errors import SnugpackError
from snugpack.settings.values import Count, checked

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
        sequence_parallel: How many processes compute each pass together. ``budget`` counts the tokens of one of them.
    """

    mode: Mode = "auto"
    budget: Count | None = None
    order: Order = "trainer"
    weighting: Weighting | None = None
    sequence_parallel: Count = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)  # NumPy's integers too
            checked([int(value) if is_whole else value], field.type, f"packing.{field.name}={value!r}")

    def refuse_splitting(self) -> None:
        """Stop if passes are to be shared among processes. A caller that sees only its own samples cannot do that."""
        if self.sequence_parallel > 1:
            raise SnugpackError("packing.sequence_parallel needs the whole step, so use snugpack.Trainer for it.")

    def on_one_process(self) -> "Packing":
        """Return the settings under which a single process makes the same passes."""
        return replace(self, sequence_parallel=1, budget=self.budget and self.budget * self.sequence_parallel)

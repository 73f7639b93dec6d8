"""``snugpack.packed``: packing as a property of a model's call, under anyone's trainer and any loss."""

from snugpack.calls.context import packed, step
from snugpack.savings import Savings

__all__ = ["Savings", "packed", "step"]

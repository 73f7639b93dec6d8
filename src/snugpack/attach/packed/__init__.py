"""Packing as a property of a model's call, under anyone's trainer and any loss."""

from snugpack.attach.packed.backbone import Savings
from snugpack.attach.packed.context import packed

__all__ = ["Savings", "packed"]

"""Packs: rows of one fixed length, for export and for hardware that needs static shapes."""

from snugpack.plan.packs.advice import advice
from snugpack.plan.packs.pack import Packs, pack

__all__ = ["Packs", "advice", "pack"]

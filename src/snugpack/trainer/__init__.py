"""``transformers.Trainer`` with each step computed as the fewest passes."""

from snugpack.trainer.loop import Trainer

__all__ = ["Trainer"]

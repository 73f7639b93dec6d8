"""All that the trainer knows of a task, and that protocol for any loss on tokens."""

from snugpack.objective.base import BudgetBounds, Objective, Schedule, default_budget
from snugpack.objective.tokens import TokenObjective

__all__ = ["BudgetBounds", "Objective", "Schedule", "TokenObjective", "default_budget"]

"""A step's samples into passes, and those through the model. Every way into snugpack ends here."""

from snugpack.runner.planner import BudgetBounds, Planner, Schedule
from snugpack.runner.runner import Runner, StepResult
from snugpack.runner.tokens import TokenPlanner

__all__ = ["BudgetBounds", "Planner", "Runner", "Schedule", "StepResult", "TokenPlanner"]

"""The pass runner, and one step for your own training loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin

from snugpack.attach.layout import checkpoint_functions
from snugpack.attach.model import device_of, stock_model
from snugpack.data.samples import unbatch
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, Outcome
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.logprobs import LogProbs
from snugpack.notices import notice_scope, say_once
from snugpack.objective import Objective, TokenObjective, default_budget
from snugpack.plan.advice import BUDGET_ADVICE
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.plan.sample import longest_path
from snugpack.settings.packing import Packing

_DEFAULT = Packing()
_SAID: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()  # in a loop of your own, the model is the run


def backward(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT, scale: float = 1.0) -> Tensor:
    """Add one step's gradient to the model's ``.grad`` and return the step's loss, detached.

    Args:
        model: A causal language model. Under DDP each process gives its own samples, and DDP averages the gradients.
        samples: Rows with ``input_ids`` and, optionally, ``labels`` (unshifted, -100 to ignore); or one padded batch.
        packing: Without a budget, a pass holds up to 2,048 tokens on a CPU and 16,384 elsewhere.
        scale: Multiplies the gradient but not the returned loss, as a float16 ``GradScaler.get_scale()`` needs.
    """

    def go_backward(loss: Tensor, last: bool) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            (loss * scale).backward()

    with _started(model, samples, CrossEntropy(), packing) as (objective, step):
        say_differences(objective.loss.differences(model))
        passes = say_advice(objective.plan(step)).passes or [objective.filler(1, 1)]
        return run_passes(objective, model, passes, go_backward).loss


def logprobs(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT) -> list[Tensor]:
    """For each sample, in order, the differentiable log-probabilities of its supervised tokens.

    The arguments are those of ``backward``. Without gradients the budget bounds memory. With them, every pass's
    activations stay until backward, so memory follows the computed tokens of all the samples.
    """
    with _started(model, samples, LogProbs(), packing) as (objective, step):
        kinds = (getattr(function, "keywords", {}).get("use_reentrant") for function in checkpoint_functions(model))
        if torch.is_grad_enabled() and any(kind is not False for kind in kinds):
            objective.unkept = "reentrant checkpointing leaves keys without a graph"
        passes = say_advice(objective.plan(step)).passes
        outputs = run_passes(objective, model, passes).outputs if passes else {}
    nothing = torch.zeros(0, device=device_of(model), requires_grad=torch.is_grad_enabled())
    return [outputs.get(number, nothing) for number in range(len(step.samples))]


def run_passes(
    objective: Objective,
    model: nn.Module,
    passes: Sequence[Any],
    go_backward: Callable[[Tensor, bool], None] | None = None,
    precision: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Outcome:
    """Run one or more passes, and add up their outcomes. ``go_backward`` gets each loss, and whether it is the last.

    They have to be in their planned order, since a kept prefix goes backward after the passes that hang from it.
    """
    runner = _Runner(objective, model, deque(passes), go_backward, precision)
    if runner.synchronises and _level(passes[-1]):
        # DDP reduces in the backward of its last forward, and a kept prefix goes backward after later ones.
        runner.waiting.append(objective.filler(1, 1))
    runner.run(level=0)
    return Outcome(runner.totals.pop("loss"), runner.totals, runner.outputs)


@dataclass
class _Runner:
    objective: Objective
    model: nn.Module
    waiting: deque[Any]
    go_backward: Callable[[Tensor, bool], None] | None
    precision: Callable[[], AbstractContextManager[object]]
    totals: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)

    @property
    def synchronises(self) -> bool:
        return self.go_backward is not None and isinstance(self.model, DistributedDataParallel)

    def run(self, level: int) -> None:
        """The passes that hang from one prefix. The planner limits how deep this goes."""
        while self.waiting and _level(self.waiting[0]) == level:
            one_pass, model = self.waiting.popleft(), self.model
            keeps = isinstance(one_pass, Pass) and one_pass.keeps
            waits = model.no_sync() if self.synchronises and self.waiting else nullcontext()  # type: ignore[operator]
            with waits, _one_cast(model) if keeps else nullcontext(), self.objective.attached(model, one_pass):
                with self.precision():
                    outcome = self.objective.run(model, one_pass)
                self._add(outcome)
                if level and not outcome.loss.requires_grad:
                    torch.clear_autocast_cache()  # it may hold copies of weights that were cast without a graph
                self.run(level + 1)
                if self.go_backward is not None and outcome.loss.requires_grad:
                    self.go_backward(outcome.loss, not (self.waiting or level))
            del outcome  # or its graph would last through the next pass

    def _add(self, outcome: Outcome) -> None:
        for name, value in {"loss": outcome.loss, **outcome.metrics}.items():
            self.totals[name] = self.totals.get(name, 0) + value.detach().float()
        for number, part in outcome.outputs.items():
            self.outputs[number] = torch.cat([self.outputs[number], part]) if number in self.outputs else part


def _level(one_pass: Any) -> int:
    return one_pass.level if isinstance(one_pass, Pass) else 0


def _one_cast(model: nn.Module) -> AbstractContextManager[object]:
    """Autocast's copies of the weights last to the end of its outermost block, and a kept graph holds its own.

    So passes inside this share one set. Checkpointed layers hold none, and are left to cast again.
    """
    if checkpoint_functions(model):
        return nullcontext()
    kind = device_of(model).type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def say_advice(plan: StepPlan) -> StepPlan:
    if plan.advice:
        say_once(plan.advice, opening=BUDGET_ADVICE)
    return plan


def say_differences(differences: list[str]) -> None:
    for difference in differences:
        say_once(f"{difference}. Passes differ from the stock run in that; snugpack.packed does not.")


@contextmanager
def _started(
    model: nn.Module, samples: Iterable[Any], loss: Loss, packing: Packing
) -> Iterator[tuple[TokenObjective, Step]]:
    if not isinstance(stock := stock_model(model), GenerationMixin):
        raise SnugpackError(f"{type(stock).__name__} is not a causal language model. Train it with snugpack.Trainer.")
    with notice_scope(_SAID.setdefault(stock, [])):
        objective = TokenObjective(loss, packing)
        objective.read_inputs_of(model)
        rows = unbatch(samples, objective.parser.picture_token) if isinstance(samples, Mapping) else list(samples)
        parsed = objective.collate(rows)
        objective.expect_pictures_of(parsed)
        objective.prepare(model)
        longest = longest_path(parsed)
        yield objective, Step(samples=parsed, budget=packing.budget or default_budget(objective.layout.device, longest))

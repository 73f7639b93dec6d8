"""The pass runner, and one step for your own training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin

from snugpack.attach.model import device_of, stock_model
from snugpack.data.samples import unbatch
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, Outcome
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.logprobs import LogProbs
from snugpack.notices import notice_scope, say_once
from snugpack.objective import Objective, TokenObjective, default_budget
from snugpack.plan.planner import Step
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
        return run_passes(objective, model, objective.plan(step).passes or [objective.filler(1, 1)], go_backward).loss


def logprobs(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT) -> list[Tensor]:
    """For each sample, in order, the differentiable log-probabilities of its supervised tokens.

    The arguments are those of ``backward``. Without gradients the budget bounds memory. With them, every pass's
    activations stay until backward, so memory follows the computed tokens of all the samples.
    """
    with _started(model, samples, LogProbs(), packing) as (objective, step):
        passes = objective.plan(step).passes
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
    """Run one or more passes, and add up their outcomes. ``go_backward`` gets each loss, and whether it is the last."""
    totals: dict[str, Tensor] = {}
    outputs: dict[int, Tensor] = {}
    for count, one_pass in enumerate(passes, 1):
        waits = go_backward is not None and isinstance(model, DistributedDataParallel) and count < len(passes)
        with model.no_sync() if waits else nullcontext(), objective.attached(model, one_pass):  # type: ignore[operator]
            with precision():
                outcome = objective.run(model, one_pass)
            if go_backward is not None and outcome.loss.requires_grad:
                go_backward(outcome.loss, count == len(passes))
        for name, value in {"loss": outcome.loss, **outcome.metrics}.items():
            totals[name] = totals.get(name, 0) + value.detach().float()
        outputs |= outcome.outputs
        del outcome  # or its graph would last through the next pass
    return Outcome(totals.pop("loss"), totals, outputs)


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
        longest = max((len(path) for sample in parsed for path in sample.paths), default=0)
        yield objective, Step(samples=parsed, budget=packing.budget or default_budget(objective.layout.device, longest))

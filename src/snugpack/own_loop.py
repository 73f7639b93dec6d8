"""One step for your own training loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn
from transformers import GenerationMixin

from snugpack.attach.model import refuse_unsupported, stock_model
from snugpack.data.parser import unbatch
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, say_differences
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.logprobs import LogProbs
from snugpack.notices import notice_scope
from snugpack.plan.sample import IGNORE, PADDING, Sample
from snugpack.probe import probe
from snugpack.runner import Runner, TokenPlanner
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
    with _started(model, samples, CrossEntropy(), packing) as (planner, parsed):
        loss = Runner(model, planner, scale=scale).backward(parsed).outcome.loss
        say_differences(planner.loss.differences(model))
        return loss


def logprobs(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT) -> list[Tensor]:
    """For each sample, in order, the differentiable log-probabilities of its supervised tokens.

    The arguments are those of ``backward``. Without gradients the budget bounds memory. With them, every pass's
    activations stay until backward, so memory follows the computed tokens of all the samples.
    """
    with _started(model, samples, LogProbs(), packing) as (planner, parsed):
        return Runner(model, planner).outputs(parsed)


@contextmanager
def _started(
    model: nn.Module, samples: Iterable[Any], loss: Loss, packing: Packing
) -> Iterator[tuple[TokenPlanner, list[Sample]]]:
    stock = stock_model(model)
    if not isinstance(stock, GenerationMixin):
        raise SnugpackError(f"{type(stock).__name__} is not a causal language model. Train it with snugpack.Trainer.")
    with notice_scope(_SAID.setdefault(stock, [])):
        refuse_unsupported(model)
        planner = TokenPlanner(loss, packing)
        planner.read_inputs_of(model)
        rows = unbatch(samples, planner.parser.picture_token) if isinstance(samples, Mapping) else list(samples)
        parsed = planner.parse(rows)
        if probe(model).head.own_loss == "unshifted" and _are_shifted(parsed):
            planner.parser = replace(planner.parser, shifts=False)
            parsed = planner.parse(rows)
        planner.expect_pictures_of(parsed)
        yield planner, parsed


def _are_shifted(samples: Sequence[Sample]) -> bool:
    """Whether labels are mostly the token after their place, as a model whose own loss does not shift them needs."""
    follow, stay = 0, 0
    for path in (path for sample in samples for path in sample.paths):
        at = np.flatnonzero(path.labels[:-1] != IGNORE)
        at = at[path.column(PADDING)[at + 1] == 0]
        follow += int((path.labels[at] == path.tokens[at + 1]).sum())
        stay += int((path.labels[at] == path.tokens[at]).sum())
    return follow > stay

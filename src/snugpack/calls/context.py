"""``snugpack.packed`` and ``snugpack.step``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from torch import Tensor, nn

from snugpack.attach.hub_kernels import try_hub_kernels
from snugpack.calls.block import OPEN, Block, models_in
from snugpack.calls.following import following
from snugpack.calls.lookahead import Lookahead, calls_in
from snugpack.errors import SnugpackError
from snugpack.notices import logger, notice_scope, say_once
from snugpack.savings import Savings
from snugpack.settings.packing import Packing

_DEFAULT = Packing()


@contextmanager
def packed(model_or_trainer: Any, packing: Packing | None = None) -> Iterator[Savings]:
    """Within the block, a model computes no padding and each shared prefix once, and returns what it always did.

    A padded batch goes in and padded hidden states come out, so heads, losses and trainers stay as they are. A call
    that cannot be served exactly takes the stock path, and says why once. Values at padding are finite, but not the
    stock ones; if a gradient reaches one, backward stops with an error.

    Under a trainer, a prefix that several micro-batches of a step share is computed once too. In a loop of your own,
    ``snugpack.step`` marks the steps.

    Args:
        model_or_trainer: A transformers model in any wrapper, or an object that holds some as attributes, as a trainer
            holds its policy, reference, teacher and reward models.
        packing: Its ``mode`` and ``budget`` apply. The order and weighting of samples stay the caller's.
    """
    packing = packing or _DEFAULT
    for name in "order", "weighting":
        if getattr(packing, name) != getattr(_DEFAULT, name):
            raise SnugpackError(
                f"snugpack.packed leaves the samples and the loss to you, so it cannot apply packing.{name}."
            )
    packing.refuse_splitting()
    if not models_in(model_or_trainer):
        raise SnugpackError(f"{type(model_or_trainer).__name__} is not a transformers model, and holds none.")
    savings = Savings()
    try:
        with packing_calls(model_or_trainer, packing, savings, []):
            yield savings
    finally:
        logger.warning(savings.report())  # the level that Python shows without any set-up


@contextmanager
def packing_calls(holder: Any, packing: Packing, savings: Savings, said: list[str]) -> Iterator[None]:
    """Do what ``packed`` does, counting on in ``savings`` and repeating no notice that is in ``said``."""
    with notice_scope(said), ExitStack() as stack:
        _try_hub_kernels(holder)
        obstacle = _obstacle(holder)
        if obstacle:
            say_once(f"snugpack.packed takes the stock path: {obstacle}.")
        elif packing.mode != "off":
            block = Block(holder, packing, savings, said)
            stack.enter_context(block.opened())
            if isinstance(holder, transformers.Trainer):
                stack.enter_context(following(holder, block))
        yield


@contextmanager
def step(micro_batches: Any) -> Iterator[None]:
    """Mark one optimiser step of your own loop, so that ``packed`` shares prefixes among all its micro-batches.

    A shared prefix goes backward once: when the block ends, or before anything reads a weight's ``.grad``. So clipping
    and the optimiser's step may be inside the block or after it. Outside ``packed`` this does nothing.

    Args:
        micro_batches: A list of the step's padded batches, each with ``input_ids`` and perhaps ``attention_mask``; or
            one batch with all the step's rows. They only show what to keep: calls with other rows are as exact.
    """
    if isinstance(micro_batches, Mapping | Tensor):
        calls = [row for call in calls_in(micro_batches) for row in call.in_parts(1)]
    elif isinstance(micro_batches, Sequence):
        calls = [call for batch in micro_batches for call in calls_in(batch)]
    else:
        kind = type(micro_batches).__name__
        raise SnugpackError(f"snugpack.step needs a list of micro-batches. Reading a {kind} ahead would use it up.")
    with ExitStack() as stack:
        for block in OPEN:
            stack.enter_context(block.step(Lookahead(calls, len(micro_batches))))
        yield


def _try_hub_kernels(holder: Any) -> None:
    for model in models_in(holder):
        try_hub_kernels(model, holder.args.device if isinstance(holder, transformers.Trainer) else None)


def _obstacle(holder: Any) -> str | None:
    if isinstance(holder, nn.DataParallel) or getattr(getattr(holder, "args", None), "n_gpu", 0) > 1:
        return "DataParallel copies the model for each call. Start one process for each GPU with torchrun"
    if isinstance(holder, transformers.Trainer) and holder.get_cp_size() * holder.get_sp_size() > 1:
        return "context and sequence parallelism split each row between processes"
    return None

"""One step for your own training loop."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin

from snugpack.attention.call import device_of, send, stock_model
from snugpack.data.collate import collate_rows
from snugpack.errors import SnugpackError
from snugpack.objectives.protocol import Step
from snugpack.objectives.text import TextObjective, default_budget
from snugpack.plan.sample import Sample
from snugpack.settings.packing import Packing

_DEFAULT = Packing()


def backward(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT, scale: float = 1.0) -> Tensor:
    """Add one step's gradient to the model's ``.grad`` and return the step's loss, detached.

    Args:
        model: A causal language model. Under DDP each process gives its own samples, and DDP averages the gradients.
        samples: Rows with ``input_ids`` and, optionally, ``labels`` (unshifted, -100 to ignore); or one padded batch.
        packing: Without a budget, a pass holds up to 2,048 tokens on a CPU and 16,384 elsewhere.
        scale: Multiplies the gradient but not the returned loss, as a float16 ``GradScaler.get_scale()`` needs.
    """
    objective, rows, budget = _start(model, samples, packing)
    passes = objective.plan(Step(samples=rows, budget=budget)).passes or [objective.filler(1, 1)]
    losses = []
    for one in passes:
        with model.no_sync() if isinstance(model, DistributedDataParallel) and one is not passes[-1] else nullcontext():
            with objective.attached(model):
                loss = objective.run(model, one).loss
                with torch.autocast(loss.device.type, enabled=False):
                    (loss * scale).backward()
            losses.append(loss.detach())
    return torch.stack(losses).sum()


def logprobs(model: nn.Module, samples: Iterable[Any], *, packing: Packing = _DEFAULT) -> list[Tensor]:
    """For each sample, in order, the differentiable log-probabilities of its supervised tokens.

    The arguments are those of ``backward``. Without gradients the budget bounds memory. With them, every pass's
    activations stay until backward, so memory follows the computed tokens of all the samples.
    """
    objective, rows, budget = _start(model, samples, packing)
    paths = objective.trimmed([path for (path,) in rows])
    live = [index for index, path in enumerate(paths) if len(path.at)]
    results = [torch.zeros(0, device=device_of(model), requires_grad=torch.is_grad_enabled())] * len(paths)
    for cut in objective.cut([paths[index] for index in live], budget):
        members = [live[member] for member in cut.members]
        layout = objective.lay_out([paths[index] for index in members], cut)
        with objective.attached(model):
            values = objective.reader.logprobs(model, layout)
        parts = values[send(layout.reads.slots, values.device)].split([len(paths[index].at) for index in members])
        for index, part in zip(members, parts, strict=True):
            results[index] = part
    return results


def _start(model: nn.Module, samples: Iterable[Any], packing: Packing) -> tuple[TextObjective, list[Sample], int]:
    if not isinstance(stock := stock_model(model), GenerationMixin):
        raise SnugpackError(f"{type(stock).__name__} is not a causal language model. Train it with snugpack.Trainer.")
    objective = TextObjective(packing)
    objective.refuse_inputs_of(model)
    if isinstance(samples, Mapping):
        rows = collate_rows([], lambda _: samples, objective.model_inputs)
    else:
        rows = objective.collate(list(samples))
    lengths = [len(path) for (path,) in rows]
    if packing.budget is not None and max(lengths, default=0) > packing.budget:
        index = int(np.argmax(lengths))
        raise SnugpackError(f"Sample {index} has {lengths[index]:,} tokens, over packing.budget={packing.budget}.")
    objective.prepare(model)
    return objective, rows, packing.budget or default_budget(objective.device, max(lengths, default=0))

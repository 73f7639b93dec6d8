"""How many tokens may be kept from call to call, so that a run that fits without them still fits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from snugpack.attach.checkpointing import can_checkpoint, is_checkpointing
from snugpack.attach.model import device_of
from snugpack.runner.free_memory import free_bytes
from snugpack.runner.memory import Method, Size, activation_bytes, size_of

_SHARE = 0.5  # of the memory that the calls leave free. The rest is for what an estimate misses, and for other models
_CPU_SHARE = 0.25  # between what a graph keeps, the heap has holes of nearly as much again
_LOGIT_BYTES = 12  # a logit in float32, its log-softmax and a gradient
_CHUNK_ROWS = 2048  # of logits, in a head that makes a few at a time


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a step's calls need for themselves."""

    cells: int  # of the largest
    trains: bool
    all_logits: bool  # whether the head makes every cell's logits at once


@dataclass(frozen=True)
class Allowance:
    tokens: int
    checkpointed: bool = False  # whether the prefixes fit only if their backward computes each layer again


class Room:
    """The memory that the models of one block share."""

    def __init__(self) -> None:
        self._sizes: dict[PreTrainedModel, Size | None] = {}

    @contextmanager
    def shared_with(self, model: PreTrainedModel) -> Iterator[None]:
        self._sizes[model] = None
        try:
            yield
        finally:
            del self._sizes[model]

    def allowance(
        self, model: PreTrainedModel, demand: Demand, wanted: int, kept_bytes: int, *, graph: bool
    ) -> Allowance:
        """Return how many of the ``wanted`` tokens fit. Each leaves ``kept_bytes``, beside its ``graph``."""
        size, method = self._size(model), _method(model)
        needed = max(self._needed(one, demand, goes_backward=graph and one is model) for one in self._sizes)
        device = device_of(model)
        spare = (_CPU_SHARE if device.type == "cpu" else _SHARE) * max(0.0, free_bytes(device) - needed)
        if not graph:
            return Allowance(min(wanted, int(spare / (kept_bytes + _forward_bytes(size, method)))))
        plain = int((spare - _cast_bytes(model, method)) / (kept_bytes + activation_bytes(size, method)))
        if plain >= wanted or method.checkpointing or not (model.training and can_checkpoint(model)):
            return Allowance(max(0, min(wanted, plain)))
        lean = int(spare / (kept_bytes + activation_bytes(size, replace(method, checkpointing=True))))
        return Allowance(min(wanted, lean), checkpointed=True)

    def _needed(self, model: PreTrainedModel, demand: Demand, *, goes_backward: bool) -> float:
        """Return the most that one of a model's calls takes, as the stock run would make it."""
        size, method = self._size(model), _method(model)
        rows = demand.cells if demand.all_logits else min(demand.cells, _CHUNK_ROWS)
        logits = _LOGIT_BYTES * rows * size.vocabulary
        if not (goes_backward or (demand.trains and model.training)):
            return logits + demand.cells * _forward_bytes(size, method)
        # Under DDP, the last call's gradient and the prefixes' are held apart before they are added.
        copies = 3 if torch.distributed.is_initialized() else 1
        trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        return logits + demand.cells * activation_bytes(size, method) + copies * trained + _cast_bytes(model, method)

    def _size(self, model: PreTrainedModel) -> Size:
        size = self._sizes[model] = self._sizes[model] or size_of(model)
        return size


def _method(model: PreTrainedModel) -> Method:
    half = model.dtype.itemsize == 2 or torch.is_autocast_enabled(device_of(model).type)
    return Method(lora=False, checkpointing=model.training and is_checkpointing(model), precision=2 if half else 4)


def _forward_bytes(size: Size, method: Method) -> float:
    """Without a graph, a token is in one layer at a time."""
    return 2 * activation_bytes(size, replace(method, checkpointing=False)) / size.layers


def _cast_bytes(model: PreTrainedModel, method: Method) -> int:
    """A graph holds autocast's copies of the weights, unless its layers are checkpointed."""
    casts = method.precision < model.dtype.itemsize and not method.checkpointing
    return method.precision * model.num_parameters() if casts else 0

"""How the processes of a run work together: in a loop of your own, or under Accelerate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from snugpack.attach.model import device_of, is_sharded, without_data_parallel
from snugpack.attention.group import Group
from snugpack.plan.planner import Pass
from snugpack.private.torch import as_one_call, uncompiled
from snugpack.runner.reduction import Reduction

T = TypeVar("T")


class Processes(ABC):
    model: nn.Module  # what a pass calls
    index, count = 0, 1  # among the processes that a step's samples are dealt to
    group: Group | None = None  # those that compute each pass with this one
    owns_gradient = False  # whether a step starts from no gradient, and so can be cleared and done again

    @property
    @abstractmethod
    def sharded(self) -> bool: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    def meet_in_passes(self) -> bool:
        """Whether processes wait for each other within a pass, so that none may fail in one and try again."""
        return self.sharded or self.group is not None

    @property
    def meet_in_backward(self) -> bool:
        """Whether a process waits for all others while it goes backward."""
        return self.sharded

    @abstractmethod
    def precision(self) -> AbstractContextManager[object]:
        """Return the context of a forward."""

    @abstractmethod
    def backward(self, loss: Tensor, ends_step: bool) -> None: ...

    @abstractmethod
    def reduce(self) -> None:
        """Finish the gradient, once this process has done its passes or failed in them."""

    def around_pass(self, ends_step: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def as_one_call(self, work: Callable[[nn.Module], T]) -> T:
        """Do ``work`` on the model, such that other processes see one call however many passes it makes."""
        return work(self.model)

    @contextmanager
    def own_draws(self, has_dropout: bool) -> Iterator[None]:
        """A group's processes have one seed and one shape, so neighbouring tokens would all get one dropout mask."""
        if self.group is None or not has_dropout:
            yield
            return
        seed, device = int(torch.randint(1 << 62, ())) + self.index, self.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def fillers(self, passes: Sequence[Pass], *, go_backward: bool) -> int:
        """Return how many empty passes have to follow. Sharded ones that go backward are left to ``Lockstep``."""
        count = self.largest(len(passes)) if self.sharded and not go_backward else len(passes)
        return max(1, count) - len(passes)

    def largest(self, value: int) -> int:
        """Return the largest of all processes' values."""
        if not distributed.is_initialized() or (self.count == 1 and not self.sharded):
            return value
        largest = torch.tensor(int(value), device=self.device)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return int(largest)


class OwnLoop(Processes):
    """Each process has samples of its own. DDP or FSDP, if the model is in one, averages gradients in backward."""

    def __init__(self, model: nn.Module, scale: float) -> None:
        self.model, self._scale = model, scale
        wrapper = uncompiled(model) or model
        self._ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None

    @property
    def sharded(self) -> bool:
        return is_sharded(self.model)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def meet_in_backward(self) -> bool:
        return self._ddp is not None or self.sharded

    def precision(self) -> AbstractContextManager[object]:
        return nullcontext()  # the caller's autocast holds

    def backward(self, loss: Tensor, ends_step: bool) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            (loss * self._scale).backward()

    def reduce(self) -> None:
        """The last backward has done that."""

    def around_pass(self, ends_step: bool) -> AbstractContextManager[object]:
        return nullcontext() if self._ddp is None or ends_step else self._ddp.no_sync()

    def as_one_call(self, work: Callable[[nn.Module], T]) -> T:
        ddp = self._ddp
        return work(self.model) if ddp is None else as_one_call(ddp, lambda: work(ddp.module))

    def fillers(self, passes: Sequence[Pass], *, go_backward: bool) -> int:
        """DDP reduces in the backward of its last forward, and a kept prefix goes backward after later ones."""
        if self._ddp is not None and passes and passes[-1].level:
            return 1
        return super().fillers(passes, go_backward=go_backward)


class Accelerated(Processes):
    """All processes hold the whole step, and each computes its part, under DDP, FSDP or DeepSpeed.

    In DDP's own reduction, a process that has run out of memory leaves the others waiting. So passes go round it, and
    ``Reduction`` takes its place.
    """

    owns_gradient = True

    def __init__(self, model: nn.Module, accelerator: Accelerator, group: Group | None = None) -> None:
        self.model, self.accelerator, self.group = without_data_parallel(model), accelerator, group
        self.index, self.count = accelerator.process_index, accelerator.num_processes
        self._reduction: Reduction | None = None  # from a step's last backward on

    @property
    def sharded(self) -> bool:
        return self.accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    def precision(self) -> AbstractContextManager[object]:
        return self.accelerator.autocast()

    def backward(self, loss: Tensor, ends_step: bool) -> None:
        accelerator = self.accelerator
        if self.sharded:  # these engines average over processes, and the weights already allow for all of them
            loss = loss * self.count
        if ends_step and self.count > 1 and not self.meet_in_passes:
            self._reduction = Reduction(self.model)
        if accelerator.distributed_type != DistributedType.DEEPSPEED:
            with nullcontext() if self._reduction is None else self._reduction.alongside():
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)
            return
        # DeepSpeed steps the optimiser in every backward that is told to synchronise.
        due = accelerator.sync_gradients
        accelerator.sync_gradients = due and ends_step
        try:
            accelerator.backward(loss, scale_wrt_gas=False)
        finally:
            accelerator.sync_gradients = due

    def reduce(self) -> None:
        if self.count > 1 and not self.sharded:
            reduction, self._reduction = self._reduction or Reduction(self.model), None
            reduction.finish()

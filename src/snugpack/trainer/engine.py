"""Run a step's passes under one process, DDP, FSDP or DeepSpeed, and survive running out of memory."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, distributed, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from snugpack.attach.checkpointing import checkpointing, is_checkpointing
from snugpack.attach.keeping import SHARDED
from snugpack.errors import SnugpackError
from snugpack.losses.base import Outcome
from snugpack.notices import logger
from snugpack.objective import Objective, TokenObjective
from snugpack.plan.planner import Pass, Step, StepPlan
from snugpack.step import run_passes, say_advice
from snugpack.trainer.remedies import remedies

_BUCKET = 1 << 24  # gradient elements in one all-reduce


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator raises the dedicated type; MPS, cuBLAS and the CPU say it in words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


class Engine:
    def __init__(self, model: nn.Module, objective: Objective, accelerator: Accelerator) -> None:
        # DDP would reduce inside backward, where a process that has run out of memory leaves the others waiting.
        # So passes go round it, and `_reduce` follows once all processes have succeeded.
        self.model = model.module if isinstance(model, DistributedDataParallel | DataParallel) else model
        self.objective, self.accelerator = objective, accelerator
        self.sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
        self.checkpointing: bool | None = None  # the run's choice; None leaves the model as the user set it
        if self.sharded:
            self._keep_no_prefix(SHARDED)
        with accelerator.autocast():
            try:
                return objective.prepare(self.model)
            except torch.OutOfMemoryError:
                pass  # the failed call's tensors go only with the exception
            self.release()
            objective.prepare(self.model)

    def run_step(self, step: Step) -> tuple[Outcome, StepPlan, int]:
        """This process's share of the outcome; its plan; and the budget that turned out to fit."""
        while True:
            plan = self.objective.plan(step)
            with checkpointing(self.model, self._checkpointing_for(step)):
                outcome = self._attempt(plan, step.training)
            # An evaluation batch is one process's own affair. A sharded process that fails has raised by now.
            together = step.training and not self.sharded
            if not (self.max_over_processes(outcome is None) if together else outcome is None):
                assert outcome is not None
                if together and step.processes > 1:
                    self._reduce()
                return outcome, say_advice(plan) if step.training else plan, step.budget
            if step.training:
                self.model.zero_grad()
            self.release()
            if step.training and self._checkpointing_for(step) is False and step.budget <= max(1, _largest(step)):
                self.checkpointing = True  # smaller passes would not help the longest sample
                logger.warning("Out of memory. Doing the step again with gradient checkpointing.")
                continue
            keeps = any(isinstance(one, Pass) and one.keeps for one in plan.passes)
            if step.budget <= _largest(step) and (self.max_over_processes(keeps) if together else keeps):
                self._keep_no_prefix("memory ran out")
                logger.warning("Out of memory. Doing the step again without keeping a prefix from pass to pass.")
                continue
            if step.budget == 1:
                with checkpointing(self.model, self.checkpointing):
                    helps = remedies(self.model, self.objective.unit, self.accelerator.mixed_precision, _largest(step))
                raise SnugpackError(f"Out of memory even with one sample in a pass. {helps}")
            step = replace(step, budget=step.budget // 2)
            logger.warning(f"Out of memory. Doing the step again with packing.budget={step.budget}.")

    def run(self, passes: Sequence[Any], *, training: bool) -> Outcome:
        with torch.set_grad_enabled(training):
            return run_passes(self.objective, self.model, passes, self._backward, self.accelerator.autocast)

    def max_over_processes(self, value: int) -> int:
        """The largest of all processes' values."""
        if self.accelerator.num_processes == 1:
            return value
        largest = torch.tensor(int(value), device=self.accelerator.device)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return int(largest)

    def release(self) -> None:
        gc.collect()
        clear_device_cache()

    def _keep_no_prefix(self, reason: str) -> None:
        if isinstance(self.objective, TokenObjective):
            self.objective.unkept = reason

    def _checkpointing_for(self, step: Step) -> bool | None:
        """A sample over the budget, as a stream may bring, has not been shown to fit without the user's setting."""
        untried = self.checkpointing is False and _largest(step) > step.budget and is_checkpointing(self.model)
        return None if untried else self.checkpointing

    def _attempt(self, plan: StepPlan, training: bool) -> Outcome | None:
        passes = list(plan.passes)
        # Sharded processes gather weights together, so all make equally many passes.
        count = max(1, self.max_over_processes(len(passes)) if self.sharded else len(passes))
        passes += [self.objective.filler(1, 1) for _ in range(count - len(passes))]
        try:
            return self.run(passes, training=training)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if self.sharded:
                raise SnugpackError(
                    "Out of memory, and a sharded step cannot be done again. Resume with a lower packing.budget."
                ) from None
            return None

    def _backward(self, loss: Tensor, last: bool) -> None:
        accelerator = self.accelerator
        if self.sharded:  # these engines average over processes, and the weights already allow for all of them
            loss = loss * accelerator.num_processes
        if accelerator.distributed_type != DistributedType.DEEPSPEED:
            accelerator.backward(loss * accelerator.gradient_accumulation_steps)
            return
        # DeepSpeed steps the optimiser in every backward that is told to synchronise.
        due = accelerator.sync_gradients
        accelerator.sync_gradients = due and last
        accelerator.backward(loss, scale_wrt_gas=False)
        accelerator.sync_gradients = due

    def _reduce(self) -> None:
        """Sum gradients over processes. One that no process has, as for an idle expert, stays ``None``."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=self.accelerator.device)
        distributed.all_reduce(used)
        bucket: list[Tensor] = []
        size = 0
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if not users:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if bucket and (size + parameter.numel() > _BUCKET or parameter.dtype != bucket[0].dtype):
                _sum_over_processes(bucket)
                bucket, size = [], 0
            bucket.append(parameter.grad)
            size += parameter.numel()
        if bucket:
            _sum_over_processes(bucket)


def _largest(step: Step) -> int:
    """In tokens; 0 for images."""
    return max((len(path) for sample in step.samples for path in getattr(sample, "paths", ())), default=0)


def _sum_over_processes(tensors: list[Tensor]) -> None:
    if len(tensors) == 1 and tensors[0].is_contiguous():
        distributed.all_reduce(tensors[0])
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))

"""Choose the budget from free memory, by trying the worst pass that the data can produce."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.attach.trial import untraced
from snugpack.objective import BudgetBounds
from snugpack.step import run_passes
from snugpack.trainer.engine import Engine, is_out_of_memory
from snugpack.trainer.host_memory import available_bytes

_HEADROOM = 0.9  # of the free memory; the rest is for fragmentation and for other programs
_TEMPORARIES = 1.5  # peak memory of a pass, for each byte that its forward keeps


def fitting_budget(engine: Engine, bounds: BudgetBounds, optimiser: Any) -> int:
    """0 if not even the largest sample fits. All processes call this together, and the model is left as it was."""
    device = engine.accelerator.device
    with untraced(engine.model, device):
        budget = _largest_fit(engine, bounds, optimiser)
    engine.model.zero_grad()
    if device.type != "cpu":
        engine.release()
    return -engine.max_over_processes(-budget)


def _largest_fit(engine: Engine, bounds: BudgetBounds, optimiser: Any) -> int:
    device, floor = engine.accelerator.device, bounds.largest
    ceiling = max(bounds.ceiling, floor)
    if engine.sharded and not has_peak_counter(device):
        return ceiling
    trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
    # DeepSpeed makes its optimiser state at the start.
    future = 0 if hasattr(engine.model, "zero_optimization") else missing_state_bytes(optimiser, trained)
    kept = engine.objective.kept_bytes(floor)  # the worst pass has no such keys. The longest sample can do without
    if not has_peak_counter(device):
        # Running out of memory may end the process here, so one pass is counted and the rest is worked out.
        room = free_bytes(device) - future - sum(map(_bytes, trained))
        size = max(floor, ceiling // 16)
        need = _saved_bytes(engine, engine.objective.filler(size, floor), room * size // floor) / size
        fitting = _HEADROOM * (room - kept) / _TEMPORARIES / need
        return 0 if need * floor > room else int(min(ceiling, max(floor, fitting)))
    if engine.sharded:
        # One process must not fail alone, so the only trial is a small one. It also brings the gradients into being.
        size = max(floor, ceiling // 16)
        _peak_bytes(engine, engine.objective.filler(1, 1))
        need = _peak_bytes(engine, engine.objective.filler(size, floor)) / size
        return int(min(ceiling, max(floor, _HEADROOM * (free_bytes(device) - future) / need)))
    if free_bytes(device) < future + sum(map(_bytes, trained)):
        return 0
    for parameter in trained:  # every pass but a step's first runs beside the gradients
        parameter.grad = torch.zeros_like(parameter)
    room, size = free_bytes(device) - future, ceiling
    while True:
        need = _peak_bytes(engine, engine.objective.filler(size, floor))
        if need <= (_HEADROOM * (room - kept) if size > floor else room):
            return size
        if size == floor:
            return 0
        size = max(floor, int(size * (0.5 if math.isinf(need) else min(0.9, _HEADROOM * (room - kept) / need))))


def missing_state_bytes(optimiser: Any, trained: list[nn.Parameter]) -> int:
    """Optimisers make their state in the first step. One that we do not know is taken to be like Adam."""
    while hasattr(optimiser, "optimizer"):
        optimiser = optimiser.optimizer
    if optimiser is None or optimiser.state:
        return 0
    name, size = type(optimiser).__name__.lower(), sum(map(_bytes, trained))
    if "8bit" in name or getattr(getattr(optimiser, "args", None), "optim_bits", None) == 8:
        return 2 * sum(_bytes(parameter) // parameter.element_size() for parameter in trained)
    if "sgd" in name or "adafactor" in name:
        return size if optimiser.defaults.get("momentum") or optimiser.defaults.get("beta1") else 0
    return size if "lion" in name else 2 * size


def has_peak_counter(device: torch.device) -> bool:
    return device.type == "cuda"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_bytes()


def _peak_bytes(engine: Engine, one_pass: Any) -> float:
    """Measured rather than left to fail, since Windows drivers spill into system memory instead of failing."""
    device = engine.accelerator.device
    engine.release()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        engine.run([one_pass], training=True)
    except RuntimeError as error:
        if engine.sharded or not is_out_of_memory(error):
            raise
        return math.inf
    return max(1, torch.cuda.max_memory_allocated(device) - before)


def _saved_bytes(engine: Engine, one_pass: Any, limit: int) -> float:
    """What a forward keeps for backward. It is cut short before that passes ``limit``."""
    counted = {parameter.untyped_storage().data_ptr() for parameter in engine.model.parameters()}
    total = 1

    def count(tensor: Tensor) -> Tensor:
        nonlocal total
        if (storage := tensor.untyped_storage()).data_ptr() not in counted:
            counted.add(storage.data_ptr())
            total += storage.nbytes()
        if total > limit:
            raise torch.OutOfMemoryError
        return tensor.detach()

    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
            torch.compiler.set_stance("force_eager"),
        ):
            run_passes(engine.objective, engine.model, [one_pass], precision=engine.accelerator.autocast)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if total > limit:
            return math.inf
    return total


def _bytes(parameter: Tensor) -> int:
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return local.numel() * local.element_size()

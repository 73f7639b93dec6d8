"""Find the largest budget that fits in free memory, by trying the worst pass that the data can produce."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.attach.trial import untraced
from snugpack.errors import SnugpackError
from snugpack.plan.planner import Pass
from snugpack.runner.free_memory import free_bytes
from snugpack.runner.memory import is_out_of_memory, state_bytes
from snugpack.runner.planner import BudgetBounds
from snugpack.runner.runner import Runner, release_memory

_HEADROOM = 0.9  # of the free memory; the rest is for fragmentation and for other programs
_TEMPORARIES = 1.5  # peak memory of a pass, for each byte that its forward keeps


def fitting_budget(runner: Runner, bounds: BudgetBounds, optimiser: Any) -> int:
    """Return 0 if not even the largest sample fits. All processes call this together. The model is left as it was."""
    device, together = runner.processes.device, runner.processes.meet_in_passes
    floor, ceiling = bounds.largest, max(bounds.ceiling, bounds.largest)
    trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
    is_deepspeed = hasattr(runner.model, "zero_optimization")  # which makes its optimiser state at the start
    future = 0 if is_deepspeed else missing_state_bytes(optimiser, trained)
    with untraced(runner.model, device):
        if not has_peak_counter(device):
            budget = ceiling if together else _counted(runner, floor, ceiling, future + sum(map(_bytes, trained)))
        elif together:
            budget = _scaled(runner, floor, ceiling, future)
        else:
            budget = _tried(runner, floor, ceiling, future, trained)
    runner.model.zero_grad()
    if device.type != "cpu":
        release_memory()
    return -runner.processes.largest(-budget)


def has_peak_counter(device: torch.device) -> bool:
    return device.type == "cuda"


def missing_state_bytes(optimiser: Any, trained: list[nn.Parameter]) -> int:
    """Optimisers make their state in the first step."""
    while hasattr(optimiser, "optimizer"):
        optimiser = optimiser.optimizer
    if optimiser is None or optimiser.state:
        return 0
    has_8_bits = getattr(getattr(optimiser, "args", None), "optim_bits", None) == 8
    name = "8bit" if has_8_bits else type(optimiser).__name__
    momentum = bool(optimiser.defaults.get("momentum") or optimiser.defaults.get("beta1"))
    sizes = ((_bytes(weight), weight.element_size()) for weight in trained)
    return sum(total // each * state_bytes(name, each, momentum=momentum) for total, each in sizes)


def _counted(runner: Runner, floor: int, ceiling: int, reserved: int) -> int:
    """Running out of memory may end the process here, so one forward is counted and the rest is worked out."""
    room = free_bytes(runner.processes.device) - reserved
    size = max(floor, ceiling // 16)
    need = _saved_bytes(runner, runner.planner.filler(size, floor), room * size // floor) / size
    if need * floor > room:
        return 0
    fitting = _HEADROOM * (room - runner.planner.kept_bytes(floor)) / _TEMPORARIES / need
    return int(min(ceiling, max(floor, fitting)))


def _scaled(runner: Runner, floor: int, ceiling: int, future: int) -> int:
    """A process must not fail while others wait for it, so one small pass is measured and scaled."""
    _peak_bytes(runner, runner.planner.filler())  # which brings the gradients into being
    size = max(floor, ceiling // 16)
    need = _peak_bytes(runner, runner.planner.filler(size, floor)) / size
    room = free_bytes(runner.processes.device) - future - runner.planner.kept_bytes(floor)
    return int(min(ceiling, max(floor, _HEADROOM * room / need)))


def _tried(runner: Runner, floor: int, ceiling: int, future: int, trained: list[nn.Parameter]) -> int:
    """Run the worst pass at falling sizes until one fits."""
    device = runner.processes.device
    if free_bytes(device) < future + sum(map(_bytes, trained)):
        return 0
    for parameter in trained:  # every pass but a step's first runs beside the gradients
        parameter.grad = torch.zeros_like(parameter)
    room, size = free_bytes(device) - future, ceiling
    # The worst pass has no kept keys, so room is left for those. The longest sample can do without.
    usable = _HEADROOM * (room - runner.planner.kept_bytes(floor))
    while True:
        need = _peak_bytes(runner, runner.planner.filler(size, floor))
        if need <= (usable if size > floor else room):
            return size
        if size == floor:
            return 0
        size = max(floor, int(size * (0.5 if math.isinf(need) else min(0.9, usable / need))))


def _peak_bytes(runner: Runner, one_pass: Pass) -> float:
    """The peak is measured rather than left to fail, since Windows drivers spill into system memory instead."""
    device = runner.processes.device
    release_memory()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        runner.trial(one_pass)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if runner.processes.meet_in_passes:
            size = one_pass.batch.computed
            remedies = runner.remedies(size // runner.planner.packing.sequence_parallel)
            raise SnugpackError(f"Out of memory in a trial pass of {size:,} tokens. {remedies}") from None
        return math.inf
    return max(1, torch.cuda.max_memory_allocated(device) - before)


def _saved_bytes(runner: Runner, one_pass: Pass, limit: int) -> float:
    """Return what a forward keeps for backward. It is cut short before that passes ``limit``."""
    counted = {parameter.untyped_storage().data_ptr() for parameter in runner.model.parameters()}
    total = 1

    def count(tensor: Tensor) -> Tensor:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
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
            runner.run([one_pass])
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if total > limit:
            return math.inf
    return total


def _bytes(parameter: Tensor) -> int:
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return local.numel() * local.element_size()

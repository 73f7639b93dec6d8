"""How much memory a process may still take."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file with the limit, and the line of memory.stat that counts what cannot be dropped.
_LIMITS = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
            return available_bytes() + unused  # it has the host's memory, of which the driver leaves out the page cache
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_bytes()


@contextmanager
def failing_when_full(device: torch.device) -> Iterator[None]:
    """Under Windows and WSL the driver spills into system memory, and a pass that outgrows the card then crawls.

    Within the block PyTorch's allocator refuses to grow past what is free, as the driver does elsewhere.
    """
    if device.type != "cuda" or not _driver_spills():
        yield
        return
    before, (free, total) = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(min(before, (free + torch.cuda.memory_reserved(device)) / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def _driver_spills() -> bool:
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()


def available_bytes() -> int:
    """Return this process's share of what the system has available, within a container's limit."""
    room = psutil.virtual_memory().available
    for name, held in _LIMITS:
        with suppress(OSError, ValueError, KeyError):  # no such file, or a limit of "max"
            usage = dict(line.split() for line in (_CGROUP / name).with_name("memory.stat").read_text().splitlines())
            room = min(room, max(0, int((_CGROUP / name).read_text()) - int(usage[held])))
    return room // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

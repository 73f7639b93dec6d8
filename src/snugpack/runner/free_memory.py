"""How much memory a process may still take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file with the limit, and the line of memory.stat that counts what cannot be dropped.
_LIMITS = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_bytes()


def available_bytes() -> int:
    """Return this process's share of what the system has available, within a container's limit."""
    room = psutil.virtual_memory().available
    for name, held in _LIMITS:
        with suppress(OSError, ValueError, KeyError):  # no such file, or a limit of "max"
            usage = dict(line.split() for line in (_CGROUP / name).with_name("memory.stat").read_text().splitlines())
            room = min(room, max(0, int((_CGROUP / name).read_text()) - int(usage[held])))
    return room // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

"""The computer's own memory: how much a process may take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file with the limit, and the line of memory.stat that counts what cannot be dropped.
_LIMITS = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def available_bytes() -> int:
    """This process's share of what the system has available, within a container's limit."""
    room = psutil.virtual_memory().available
    for name, held in _LIMITS:
        with suppress(OSError, ValueError, KeyError):  # no such file, or a limit of "max"
            usage = dict(line.split() for line in (_CGROUP / name).with_name("memory.stat").read_text().splitlines())
            room = min(room, max(0, int((_CGROUP / name).read_text()) - int(usage[held])))
    return room // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

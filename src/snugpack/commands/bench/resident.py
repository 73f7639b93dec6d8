"""The most main memory that this process has held, on any system."""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_STATUS = Path("/proc/self/status")
_SECONDS_BETWEEN_LOOKS = 0.005
_SEEN: dict[int, int] = {}  # by process, since a fork leaves the watching thread behind


def resident() -> int:
    """Return the bytes that are resident now.

    Linux and Windows keep the peak themselves; elsewhere it is watched from the first call on.
    """
    now = psutil.Process().memory_info().rss
    if _kept_peak() is None and os.getpid() not in _SEEN:
        _SEEN[os.getpid()] = now
        threading.Thread(target=_watch, daemon=True).start()
    return now


def peak_resident() -> int:
    return max(resident(), _kept_peak() or _SEEN[os.getpid()])


def _kept_peak() -> int | None:
    with suppress(OSError):
        found = re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())
        if found:
            return int(found[1]) * 1024
    return getattr(psutil.Process().memory_info(), "peak_wset", None)


def _watch() -> None:
    process = psutil.Process()
    while True:
        _SEEN[process.pid] = max(_SEEN[process.pid], process.memory_info().rss)
        time.sleep(_SECONDS_BETWEEN_LOOKS)

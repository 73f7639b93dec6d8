"""Keep the heap of a run on a CPU from growing. Only a command does this, since it owns its process."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from transformers import Trainer, TrainerCallback

from snugpack.tasks.base import Task
from snugpack.tasks.tokens import TokenTask

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's keys
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")
_GROWTH = 1.05
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KERNELS = 64  # above what one layer needs, forward and backward, with LoRA


def prepare_process(task: Task) -> None:
    """Call this before the process's first matrix product."""
    if task.args.device.type == "cpu" and isinstance(task, TokenTask):  # a UNet's shapes do come again
        keep_few_kernels()


def keep_few_kernels() -> None:
    """Bound oneDNN's caches, unless the user has. They read these variables once, at the process's first product.

    They would keep 1,024 kernels, one for each shape of product. A pass's layers share their shapes, but a later pass
    seldom has them again, so nearly all of those kernels are dead, and each pins a part of the heap.
    """
    if not any(name in os.environ for name in _KERNEL_CACHES):
        os.environ.update(dict.fromkeys(_KERNEL_CACHES, str(_KERNELS)))


class Heap(TrainerCallback):
    """glibc's heap during a run on a CPU. Elsewhere, and under the user's own settings for it, this does nothing.

    A page that goes back to the system after one pass has to be faulted in again by the next, so freed memory is kept.
    But small blocks that last, such as oneDNN's kernel for each new shape, split the holes that tensors leave. Tensors
    of other sizes then take new pages. So the holes' pages go back whenever the process has outgrown the most that one
    step has needed.
    """

    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None
        self._needed = 0  # the most that was resident one step after giving back
        self._fresh = True

    @contextmanager
    def kept(self, device: str) -> Iterator[None]:
        if device != "cpu" or platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_OWN):
            yield
            return
        libc = ctypes.CDLL(None)
        self._libc, self._needed, self._fresh = libc, 0, True
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_MMAP_MAX, 0)
        try:
            yield
        finally:
            self._libc = None
            # Settings cannot be read. These are the ones that glibc itself arrives at once large blocks are freed.
            for key, value in (_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20):
                libc.mallopt(key, value)
            libc.malloc_trim(0)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._libc is None:
            return
        resident = psutil.Process().memory_info().rss
        if self._fresh:
            self._needed = max(self._needed, resident)
        self._fresh = resident > _GROWTH * self._needed
        if self._fresh:
            self._libc.malloc_trim(0)


@contextmanager
def tuned_heap(trainer: Trainer) -> Iterator[None]:
    heap = Heap()
    trainer.add_callback(heap)
    with heap.kept(trainer.args.device.type):
        yield

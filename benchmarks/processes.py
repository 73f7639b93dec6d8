"""Several CPU processes over gloo, for benchmarks and tests."""

import socket
import subprocess
import sys
from pathlib import Path

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


def torchrun(processes: int, port: int) -> list[str]:
    """Return the start of a command. All meet on the loopback address."""
    options = f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return [sys.executable, "-m", "torch.distributed.run", *options]


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def launch(*words: str, processes: int = 2, seconds: float | None = 900) -> None:
    command = [*torchrun(processes, free_port()), *words]
    subprocess.run(command, check=True, timeout=seconds, cwd=Path(__file__).parents[1])


def allow_sharding_on_a_cpu():
    """FSDP2 and DeepSpeed both work over gloo, but Accelerate turns them on only where it finds a GPU."""
    PartialState._prepare_backend = lambda *args, **options: ("gloo", DistributedType.MULTI_CPU)
    start = AcceleratorState.__init__

    def patched(self, *args, fsdp_plugin=None, **options):
        start(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = patched

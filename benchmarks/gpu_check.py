"""The CUDA tests and the GPU benchmark, with no network and no optional package.

make gpu-check
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def cuda_test_files() -> list[str]:
    """Only these are collected, since others import optional packages."""
    tests = [path for path in sorted(Path("tests").rglob("test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
    return [str(path) for path in tests if find_spec("diffusers") or "diffusion" not in path.parts]


def main() -> None:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    commands = ["pytest", "-q", "-m", "cuda", *cuda_test_files()], ["benchmarks.gpu_speed"]
    codes = [
        subprocess.run([sys.executable, "-m", *words], env=environment, check=False).returncode for words in commands
    ]
    sys.exit(max(codes))


if __name__ == "__main__":
    main()

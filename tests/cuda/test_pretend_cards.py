import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import cuda_test_files


def test_the_cuda_tests_pass_on_the_pretend_cards(tmp_path):
    if not (folder := os.environ.get("SNUGPACK_PRETEND_CARD")):
        pytest.skip("SNUGPACK_PRETEND_CARD does not name the folder of a simulated card")
    if shutil.which("g++") is None:
        pytest.skip("the simulated card needs g++")
    words = ["pytest", "-q", "-m", "cuda", "--brief", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [Path(folder, "run"), "ampere", *words, *cuda_test_files()], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]

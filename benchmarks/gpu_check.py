"""The CUDA tests and the GPU benchmarks, with the active Python and no network.

Each part ends within ten minutes, and one that fails stops no other. Their results join one file, with the card and
the versions. What the environment lacks is taken from the wheels of ``gpu_kit``, and nothing is installed into it.

make gpu-check [PARTS="tests sft sft-liger trl"] [RESULTS=gpu-check.json]
"""

import argparse
import hashlib
import json
import os
import platform
import subprocess
import sys
import time
import tomllib
import zipfile
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

KIT = Path("build", "gpu-check")
PARTS = ("tests", "sft", "sft-liger", "trl")
_MOST_SECONDS, _MOST_LINES = 540, 300
_PACKAGES = ("torch", "transformers", "accelerate", "peft", "trl", "liger-kernel", "kernels", "bitsandbytes", "numpy")
_KERNELS = ("flash-attn-3", "flash-attn-4")
_CARD = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
cards = [{"name": one.name, "capability": f"{one.major}.{one.minor}", "bytes": one.total_memory} for one in cards]
print(json.dumps({"cards": cards, "cuda": torch.version.cuda}))
"""


def cuda_test_files() -> list[str]:
    """Only these are collected, since others import optional packages."""
    return [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "mark.cuda" in path.read_text("utf-8")]


def unpacked(name: str) -> str:
    """Return a folder with those of the kit's wheels that this environment lacks. pip need not be there."""
    site = KIT.absolute() / f"{name}-unpacked" / "site-packages"  # dill pickles modules from elsewhere by value
    for wheel in KIT.glob(f"{name}/*.whl"):
        package = wheel.name.partition("-")[0]
        if not any(metadata.distributions(name=package, path=[*sys.path, str(site)])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    return str(site)


def command(part: str) -> list[str]:
    if part == "tests":
        workers = str(min(6, os.cpu_count() or 1))
        return ["pytest", "-q", "-m", "cuda", "-n", workers, "--tb=short", "-p", "no:cacheprovider", *cuda_test_files()]
    return ["benchmarks.gpu_trl" if part == "trl" else "benchmarks.gpu_speed"]


def environment(part: str) -> dict[str, str]:
    """Liger patches transformers for the whole process, so the kit's is there for one part only."""
    paths = [str(Path("src").absolute()), unpacked("wheels"), *([unpacked("liger")] if part == "sft-liger" else [])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    defaults = {"SNUGPACK_DATA": str(KIT.absolute() / "data")} if (KIT / "data").is_dir() else {}
    return defaults | ({"OMP_NUM_THREADS": "2"} if part == "tests" else {}) | dict(os.environ) | own


def run(part: str) -> dict[str, Any]:
    if part == "sft-liger" and (find_spec("liger_kernel") or not any(KIT.glob("liger/*.whl"))):
        return {"status": "skipped", "seconds": 0, "output": ["The part sft has Liger if it is installed."]}
    started, words = time.monotonic(), [sys.executable, "-m", *command(part)]
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(words, env=environment(part), timeout=_MOST_SECONDS, check=False, **streams)
        status, output = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as stop:
        status, output = "timed out", stop.stdout or b""
    lines = output.decode(errors="replace").replace(str(Path.home()), "~").splitlines()[-_MOST_LINES:]
    status = "skipped" if status == "passed" and lines[-1:] and lines[-1].startswith("Skipped") else status
    return {"status": status, "seconds": round(time.monotonic() - started), "output": lines}


def machine() -> dict[str, Any]:
    """PyTorch is asked in a process of its own, so that this one takes no room on the card."""
    asked = subprocess.run([sys.executable, "-c", _CARD], capture_output=True, text=True, check=False)
    card = {"cards": asked.stderr.splitlines()[-1:]} if asked.returncode else json.loads(asked.stdout)
    path = [*sys.path, unpacked("wheels"), unpacked("liger")]
    found = {name: next(iter(metadata.distributions(name=name, path=path)), None) for name in _PACKAGES + _KERNELS}
    versions = {name: package and package.version for name, package in found.items()}
    source = b"".join(file.read_bytes() for file in sorted(Path("src").rglob("*.py")))
    release = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["version"]
    versions["snugpack"] = f"{release}+{hashlib.sha256(source).hexdigest()[:12]}"
    return card | {"system": platform.platform(), "python": platform.python_version(), "versions": versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    if not set(options.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    results = {"format": 1, "machine": machine(), "parts": {}}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    earlier = {}
    with suppress(FileNotFoundError, ValueError):
        earlier = json.loads(options.results.read_bytes())
    parts = results["parts"] = earlier["parts"] if earlier.get("machine") == results["machine"] else {}
    if not results["machine"]["cards"]:
        print("There is no CUDA card, so the tests are skipped and the benchmarks only check themselves.")
    for part in options.parts:
        print(f"== {part}", flush=True)
        parts[part] = run(part)
        print(*parts[part]["output"][-40:], f"{part}: {parts[part]['status']}", sep="\n", flush=True)
        options.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(f"The results are in {options.results}.")
    sys.exit(any(parts[part]["status"] in ("failed", "timed out") for part in options.parts))


if __name__ == "__main__":
    main()

"""Gather what ``make gpu-check`` needs on a machine without a network: wheels and data, in build/gpu-check.

That machine brings PyTorch, transformers, Accelerate and PEFT, with what those need. Versions are this environment's.

python -m benchmarks.gpu_kit [--python 3.12] [--has FILE] [--cuda 130]
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check import KIT

BROUGHT = ("torch", "transformers", "accelerate", "peft")
EXTRAS, TOOLS = ("trl", "images", "qlora"), ("pytest", "pytest-xdist")
LEFT_OUT = ("ssf",)  # only workbooks need it, and not all that it needs has a wheel
LIGER = "liger-kernel"
DATA = ("dialogue-state.jsonl", "replies.jsonl", "math.jsonl", "math-preferences.jsonl")
DATA += ("bfcl.jsonl", "tool-calls-sharegpt.json")
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("1", "2014", *(f"_2_{minor}" for minor in range(17, 36)))]


def with_needs(requirements: Iterable[str]) -> set[str]:
    """Return the names of these packages, and of all that they need here."""
    waiting, seen = list(map(Requirement, requirements)), set[tuple[str, frozenset[str]]]()
    while waiting:
        one = waiting.pop()
        name, extras = canonicalize_name(one.name), frozenset(one.extras)
        if (name, extras) not in seen and name not in LEFT_OUT:
            seen.add((name, extras))
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [
                need
                for need in needs
                if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras))
            ]
    return {name for name, _ in seen}


def wanted(present: set[str]) -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    extras = (need for extra in EXTRAS for need in project["optional-dependencies"][extra])
    names = with_needs([*project["dependencies"], *extras, *TOOLS]) - with_needs(BROUGHT) - present
    return [f"{name}=={metadata.version(name)}" for name in sorted(names)]


def download(requirements: list[str], folder: Path, python: str) -> None:
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", *options, *requirements], check=True)


def keep_one_build(wheel: Path, cuda: str) -> None:
    """bitsandbytes holds a library for each version of CUDA."""
    draft = wheel.with_suffix(".draft")
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(draft, "w") as slim:
        for entry in whole.infolist():
            build = re.search(r"libbitsandbytes_(\w+)", entry.filename)
            if build is None or build[1] in ("cpu", f"cuda{cuda}"):
                slim.writestr(entry, whole.read(entry))
    draft.replace(wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's version")
    parser.add_argument("--has", type=Path, help="a list of its packages, such as pip freeze writes")
    parser.add_argument("--cuda", help="its version of CUDA, as in 130. This saves 40 MB")
    options = parser.parse_args()
    listed = re.findall(r"[\w.-]+", options.has.read_text("utf-8")) if options.has else []
    shutil.rmtree(KIT, ignore_errors=True)
    download(wanted(set(map(canonicalize_name, listed))), KIT / "wheels", options.python)
    download([LIGER], KIT / "liger", options.python)
    for wheel in KIT.glob("wheels/bitsandbytes*.whl") if options.cuda else ():
        keep_one_build(wheel, options.cuda)
    if os.environ.get("SNUGPACK_DATA"):
        (KIT / "data").mkdir()
        for name in DATA:
            shutil.copyfile(Path(os.environ["SNUGPACK_DATA"], name), KIT / "data" / name)
    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file())
    print(f"{KIT} holds {size / 1e6:.0f} MB. Copy the repository with it, and there run: make gpu-check")


if __name__ == "__main__":
    main()

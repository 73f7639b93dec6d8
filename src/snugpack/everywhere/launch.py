"""Turn this process into the program, so that its arguments, streams, signals and exit status are its own."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from snugpack.errors import SnugpackError
from snugpack.everywhere.tally import FILE, OWNER

_STARTUP = Path(__file__).with_name("startup")


def become(words: list[str]) -> NoReturn:
    """``words`` are what would follow ``python``, or an installed command with its arguments."""
    command = _command(words)
    environment = {name: value for name, value in os.environ.items() if name != OWNER}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment[FILE] = os.path.join(tempfile.gettempdir(), f"snugpack-run-{secrets.token_hex(8)}")
    sys.stdout.flush()
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _command(words: list[str]) -> list[str]:
    if not words or words == ["-m"]:
        raise SnugpackError("Name what to run: snugpack run SCRIPT [ARG ...], or snugpack run -m MODULE [ARG ...].")
    first = words[0]
    is_module_or_script = (
        first.startswith("-") or os.path.isfile(first) or os.path.isfile(os.path.join(first, "__main__.py"))
    )
    if is_module_or_script:
        return [sys.executable, *words]
    beside_python = shutil.which(first, path=os.path.dirname(sys.executable))
    installed = beside_python or shutil.which(first)
    if installed is None:
        raise SnugpackError(f"{first} is neither a script nor an installed command. For a module, put -m before it.")
    return [installed, *words[1:]]

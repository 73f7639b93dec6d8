"""Real processes, which load no torch. A spawned one finds its work by name, so that is in a script."""

import os
import signal
import subprocess
import sys

import pytest

from snugpack.commands.bench import resident

SCRIPT = """
import os, signal, subprocess, sys, time
from snugpack.commands.bench.process import Died, isolated
from snugpack.errors import SnugpackError
from snugpack.notices import logger

def answer():
    logger.warning("a notice")
    return os.getpid()

def mistake():
    raise SnugpackError("a mistake")

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def endless():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    print("working", flush=True)
    time.sleep(60)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in sys.argv[1:]:
        try:
            print(isolated(globals()[name]) != os.getpid())
        except Died as end:
            print("killed", end.killed)
        except SnugpackError as error:
            print(error)
        except KeyboardInterrupt:
            sys.exit(130)
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return [sys.executable, str(tmp_path / "script.py")]


@posix
def test_results_notices_mistakes_and_deaths_reach_the_parent(script):
    done = subprocess.run([*script, "answer", "mistake", "killed"], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\na mistake\nkilled True\n", "a notice\n")


@posix
@pytest.mark.parametrize("end", ["ctrl-c", "kill"])
def test_no_child_outlives_its_parent(script, end):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*script, "endless"], text=True, start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == "working\n"
        os.killpg(parent.pid, signal.SIGINT) if end == "ctrl-c" else parent.kill()
        assert parent.communicate(timeout=20) == ("", "")  # the pipes close only when all who hold them have ended


@pytest.mark.parametrize("kept", [True, False], ids=["by the system", "watched"])
def test_the_peak_remembers_memory_that_was_freed(kept):
    code = f"""
import time, {resident.__name__} as memory
if not {kept}:
    memory._kept_peak = lambda: None
before = memory.resident()
block = b"x" * 100_000_000
time.sleep(0.2)
del block
print(memory.peak_resident() - before, memory.resident() - before)
"""
    peak, now = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert 95e6 < peak < 120e6 and now < 20e6

"""Python imports this as it starts, in each process under ``snugpack run``."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    hidden = PathFinder.find_spec("sitecustomize")  # the system's or the user's own
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])
    if find_spec("snugpack") is not None:  # the program may start another environment's Python
        from snugpack.everywhere.start import start

        start()


_start()

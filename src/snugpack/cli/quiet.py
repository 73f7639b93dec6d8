"""Keep other libraries' messages off the screen. A user who has set a library's own variable has asked for them."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_VARIABLES = {  # which a library reads as it loads, and that may be later
    "transformers": "TRANSFORMERS_VERBOSITY",
    "diffusers": "DIFFUSERS_VERBOSITY",
    "datasets": "DATASETS_VERBOSITY",
    "huggingface_hub": "HF_HUB_VERBOSITY",
}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Errors still show, and so does the progress of a download. Enter this inside ``warnings.catch_warnings``."""
    if "PYTHONWARNINGS" not in os.environ:
        warnings.showwarning = lambda *_: None
    names = [name for name, variable in _VARIABLES.items() if variable not in os.environ]
    variables = {_VARIABLES[name]: "error" for name in names} | {"TQDM_DISABLE": "1"}
    with ExitStack() as stack:
        for variable in variables.keys() - os.environ.keys():
            os.environ[variable] = variables[variable]
            stack.callback(os.environ.pop, variable, None)
        for logger in map(logging.getLogger, (*names, "accelerate", "bitsandbytes", "kernels")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield

"""What every command shares: its arguments, where output goes, and how mistakes are shown."""

import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, TextIO

import typer
from rich.console import Console, RenderableType

from snugpack.cli.quiet import quiet_libraries
from snugpack.errors import SnugpackError
from snugpack.notices import logger, notice_scope
from snugpack.recipe import read_recipe
from snugpack.report.terminal import printable, summary_table
from snugpack.settings.recipe import Recipe

DASHED_OVERRIDES = {"ignore_unknown_options": True}
"""Context settings that let an override start with two dashes."""

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE.yaml] [KEY=VALUE]...", help="Settings; see docs/settings.md.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object; all else goes to standard error.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Also show other libraries' messages, and how passes run.")]


def expanded(path: Path | None) -> Path | None:
    """The callback of a path option. No shell expands the ~ of --out=~/runs."""
    return path and Path(os.path.expanduser(path))


def is_typed(key: str, overrides: list[str] | None) -> bool:
    """Whether the key is on the command line, and not only in the recipe's file."""
    return any(word.lstrip("-").startswith(f"{key}=") for word in overrides or [])


def recipe_after_training(overrides: list[str] | None) -> Recipe:
    """Read the recipe of a command that uses what a run has made.

    A typed ``data.eval`` replaces the share that the file holds out. A run's own recipe means the folder that it lies
    in, wherever that has moved.
    """
    words = overrides or []
    replaces = is_typed("data.eval", words) and not is_typed("data.eval_share", words)
    recipe = read_recipe([*words, "data.eval_share=0"] if replaces else words)
    if not words or is_typed("training.output_dir", words):
        return recipe

    from snugpack.run.folder import run_around

    folder = run_around(Path(os.path.expanduser(words[0])))
    return replace(recipe, training=recipe.training | {"output_dir": str(folder)}) if folder else recipe


@dataclass(frozen=True)
class Output:
    stream: TextIO
    as_json: bool

    def show(self, summary: dict[str, Any], *screens: RenderableType) -> None:
        """Print the command's result, from the first process alone. Without ``screens``, it is a table."""
        if not _is_first_process():
            return
        if self.as_json:
            print(json.dumps(_finite(summary)), file=self.stream)
            return
        console = Console(file=self.stream, markup=False, highlight=False, emoji=False)
        for screen in screens or [summary_table(summary)]:
            console.print(screen, soft_wrap=isinstance(screen, str))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)  # looked up now, since a progress bar redirects it


@contextmanager
def command(as_json: bool = False, verbose: bool = False) -> Iterator[Output]:
    """Run a command's body: notices go to standard error, and a user's mistake ends it with one message."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the hub to convert pickles
    os.environ.setdefault("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")  # it plans anew for each length, in generation too
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler, level = _Notices(), logger.level
    logger.addHandler(handler)
    own_level = logging.DEBUG if verbose else logging.INFO
    logger.setLevel(own_level if _is_first_process() else logging.ERROR)
    output = Output(sys.stdout, as_json)
    try:
        with notice_scope(), warnings.catch_warnings(), redirect_stdout(sys.stderr) if as_json else nullcontext():
            # Pillow warns from 89 megapixels, without naming the file. Our own limit names it.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            with nullcontext() if verbose else quiet_libraries():
                yield output
    except (SnugpackError, OSError) as error:
        fail(error)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def fail(error: Exception) -> NoReturn:
    print(f"Error: {printable(str(error))}", file=sys.stderr)
    raise typer.Exit(1) from None


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

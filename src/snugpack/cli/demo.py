from pathlib import Path
from typing import Annotated

import typer

from snugpack.cli.common import AsJson, command, expanded

Out = Annotated[
    Path | None, typer.Option(callback=expanded, help="A new folder for the results.", show_default="snugpack-demo")
]
Steps = Annotated[int, typer.Option(min=1, help="Optimiser steps in each of the two runs.")]


def demo(out: Out = None, steps: Steps = 60, as_json: AsJson = False) -> None:
    """Train a small model on floor plans twice, padded and packed, and plot both loss curves. Needs no download."""
    with command(as_json) as output:
        from snugpack.demo.race import race
        from snugpack.report.terminal import summary_table

        summary = race(out, steps)
        output.show(summary, summary_table(summary))

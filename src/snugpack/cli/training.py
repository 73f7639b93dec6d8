"""The body of ``snugpack train``, which ``snugpack gist learn`` shares."""

import signal

import typer

from snugpack.cli.common import command
from snugpack.cli.streams import outliving_readers
from snugpack.recipe import read_recipe
from snugpack.report.terminal import printable


def run_training(words: list[str], as_json: bool, verbose: bool) -> None:
    with outliving_readers(), command(as_json, verbose) as output:
        recipe = read_recipe(words)
        from snugpack.commands import train
        from snugpack.report.screens import next_command, result_screen

        summary = train.run(recipe)
        if summary.get("interrupted"):
            output.show(summary, result_screen(summary))
        else:
            following = next_command(recipe, summary["output_dir"])
            output.show(summary | {"next": following}, result_screen(summary), f"\nNext:\n  {printable(following)}")
    if summary.get("interrupted"):
        raise typer.Exit(128 + signal.Signals[summary["signal"]])

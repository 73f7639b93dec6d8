import signal

import typer

from snugpack.cli.common import AsJson, Overrides, command
from snugpack.cli.streams import outliving_readers


def train(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Fine-tune a model, as in: snugpack train model.name=HuggingFaceTB/SmolLM2-135M data.train=rows.jsonl"""
    with outliving_readers(), command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(overrides or [])

        from snugpack.commands.train import run
        from snugpack.report.terminal import summary_table

        summary = run(recipe)
        output.show(summary, summary_table(summary))
    if summary.get("interrupted"):
        raise typer.Exit(128 + signal.Signals[summary["signal"]])

from typing import Annotated

import typer

from snugpack.cli.common import AsJson, Overrides, command

Steps = Annotated[
    int | None,
    typer.Option(help="How many steps to time, after one to warm up.", show_default="3 on a CPU, 10 on a GPU"),
]


def bench(overrides: Overrides = None, steps: Steps = None, as_json: AsJson = False) -> None:
    """Time a few steps of your run, stock and packed, on this machine. Nothing is saved."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(overrides or [])

        from snugpack.commands.bench.comparison import compare
        from snugpack.commands.bench.figures import screen

        summary = compare(recipe, steps)
        output.show(summary, screen(summary))

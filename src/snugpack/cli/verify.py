import typer

from snugpack.cli.common import AsJson, Overrides, command


def verify(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Compare one step's loss and gradient with the stock model's, run on one sample at a time."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(overrides or [])

        from snugpack.commands.verify import compare
        from snugpack.report.terminal import summary_table

        summary = compare(recipe)
        output.show(summary, summary_table(summary))
    if not summary["exact"]:
        raise typer.Exit(1)

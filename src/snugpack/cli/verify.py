import typer

from snugpack.cli.common import AsJson, Words, command


def verify(words: Words = None, as_json: AsJson = False) -> None:
    """Compare one step's loss and gradient with the stock model's, run on one sample at a time."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(words or [])

        from snugpack.report.terminal import figure_table
        from snugpack.tasks.verify import compare

        figures = compare(recipe)
        output.show(figures, figure_table(figures))
    if not figures["exact"]:
        raise typer.Exit(1)

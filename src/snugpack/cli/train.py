import typer

from snugpack.cli.common import AsJson, Words, command


def train(words: Words = None, as_json: AsJson = False) -> None:
    """Fine-tune a model, as in: snugpack train model.name=HuggingFaceTB/SmolLM2-135M data.train=rows.jsonl"""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(words or [])

        from snugpack.report.terminal import figure_table
        from snugpack.tasks.run import run

        figures = run(recipe)
        output.show(figures, figure_table(figures))
    if figures.get("interrupted"):
        raise typer.Exit(130)

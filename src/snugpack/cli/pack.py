from snugpack.cli.common import AsJson, Words, command


def pack(words: Words = None, as_json: AsJson = False) -> None:
    """Write data.train as Parquet, in packs of data.max_length tokens."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(words or [])

        from snugpack.report.terminal import figure_table
        from snugpack.tasks.export import export

        figures = export(recipe)
        output.show(figures, figure_table({**figures, "fill": f"{figures['fill']:.2%}"}))

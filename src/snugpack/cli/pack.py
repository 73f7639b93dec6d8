from snugpack.cli.common import AsJson, Overrides, command


def pack(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Write data.train as Parquet, in packs of data.max_length tokens."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(overrides or [])

        from snugpack.commands.pack import export
        from snugpack.report.terminal import summary_table

        summary = export(recipe)
        output.show(summary, summary_table({**summary, "fill": f"{summary['fill']:.2%}"}))

from snugpack.cli.common import AsJson, Overrides, command, is_typed, recipe_after_training


def merge(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Merge an adapter into its base model, as in: snugpack merge model.name=runs/units"""
    with command(as_json) as output:
        recipe = recipe_after_training(overrides)

        from snugpack.commands import merge
        from snugpack.commands.trained import with_trained_model
        from snugpack.report.terminal import summary_table

        # Without model.name, and in a recipe's file, training.output_dir is where the adapter is.
        named = is_typed("model.name", overrides)
        out = recipe.training["output_dir"] if named and is_typed("training.output_dir", overrides) else None
        summary = merge.merge(with_trained_model(recipe, named=named), out)
        output.show(summary, summary_table(summary))

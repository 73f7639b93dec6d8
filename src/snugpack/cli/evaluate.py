from snugpack.cli.common import AsJson, Overrides, command, is_typed, recipe_after_training


def evaluate(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Give a saved model's loss and exact matches, as in: snugpack eval model.name=runs/units data.eval=test.csv"""
    with command(as_json) as output:
        recipe = recipe_after_training(overrides)

        from snugpack.commands import evaluate
        from snugpack.commands.trained import with_trained_model
        from snugpack.report.terminal import summary_table

        summary = evaluate.evaluate(with_trained_model(recipe, named=is_typed("model.name", overrides)))
        misses = {"first_misses": "\n".join(summary["first_misses"]) or "none"} if "first_misses" in summary else {}
        output.show(summary, summary_table(summary | misses))

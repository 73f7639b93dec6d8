from typing import Any

from snugpack.cli.common import AsJson, Overrides, command, is_typed, recipe_after_training


def evaluate(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Give a saved model's loss and exact matches, as in: snugpack eval model.name=runs/units data.eval=test.csv"""
    with command(as_json) as output:
        recipe = recipe_after_training(overrides)

        from snugpack.commands import evaluate
        from snugpack.commands.trained import with_trained_model
        from snugpack.report.terminal import summary_table

        summary = evaluate.evaluate(with_trained_model(recipe, named=is_typed("model.name", overrides)))
        output.show(summary, summary_table(_shown(summary)))


def _shown(figures: dict[str, Any]) -> dict[str, Any]:
    if "sets" in figures:
        return figures | {"sets": list(map(_shown, figures["sets"]))}
    if "first_misses" in figures:
        return figures | {"first_misses": "\n".join(figures["first_misses"]) or "none"}
    return figures

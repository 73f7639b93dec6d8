from snugpack.cli.common import AsJson, Overrides, command, is_typed, recipe_after_training


def generate(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Answer or draw prompt="...", or answer the first prompts of data.eval or data.train, with a trained model."""
    with command(as_json) as output:
        recipe = recipe_after_training(overrides)

        from snugpack.commands.generate import answers
        from snugpack.commands.trained import draws_pictures, with_trained_model
        from snugpack.report.terminal import printable

        if draws_pictures(recipe):
            from snugpack.commands.draw import draw

            named, run_named = (is_typed(key, overrides) for key in ("model.name", "training.output_dir"))
            drawn = draw(recipe, named=named, run_named=run_named)
            output.show(drawn, printable("\n".join(drawn["pictures"])))
            return
        results = answers(with_trained_model(recipe, named=is_typed("model.name", overrides)))
        if recipe.prompt is not None:
            output.show(results[0], printable(results[0]["completion"]))
        else:
            text = "\n\n".join(f"{result['prompt']}\n>>> {result['completion']}" for result in results)
            output.show({"rows": results}, printable(text))

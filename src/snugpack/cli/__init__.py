"""The ``snugpack`` command's options and help. Each command's work is a file in ``commands``.

That file is imported only once the recipe has been read, so that ``--help`` and most mistakes are quick.
"""

import io
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from snugpack.cli import gist
from snugpack.cli.common import (
    DASHED_OVERRIDES,
    AsJson,
    Overrides,
    Verbose,
    command,
    expanded,
    fail,
    is_typed,
    recipe_after_training,
)
from snugpack.cli.training import run_training
from snugpack.errors import SnugpackError
from snugpack.everywhere.launch import become
from snugpack.recipe import read_recipe
from snugpack.report.terminal import printable, summary_table

app = typer.Typer(
    help="The same training run, faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(callback=expanded, help="A new folder for the results.", show_default="snugpack-demo")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps in each of the two runs.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Train a small model on floor plans twice, padded and packed, and plot both loss curves. Needs no download."""
    with command(as_json) as output:
        from snugpack.demo.race import race

        output.show(race(out, steps))


@app.command(context_settings=DASHED_OVERRIDES)
def plan(
    overrides: Overrides = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", callback=expanded, help="Also write a page with pictures.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what training would do, without loading any weights."""
    with command(as_json) as output:
        recipe = read_recipe(overrides or [])
        from snugpack.commands.plan import preview

        shown = preview(recipe, report)
        output.show(shown.summary, shown.screen)


@app.command(context_settings=DASHED_OVERRIDES)
def train(overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Fine-tune a model, as in: snugpack train model.name=HuggingFaceTB/SmolLM2-135M data.train=rows.jsonl"""
    run_training(overrides or [], as_json, verbose)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [ARG]... | -m MODULE [ARG]...", help="As after python.", show_default=False),
    ] = None,
) -> None:
    """Run a program unchanged, with every Trainer in it packed, as in: snugpack run examples/grpo_floor_plans.py"""
    try:  # not as a command, whose variables the program would inherit
        become(words or [])
    except (SnugpackError, OSError) as error:
        fail(error)


@app.command(context_settings=DASHED_OVERRIDES)
def verify(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Compare one step's loss and gradient with the stock model's, run on one sample at a time."""
    with command(as_json) as output:
        recipe = read_recipe(overrides or [])
        from snugpack.commands.verify import compare

        summary = compare(recipe)
        output.show(summary)
    if not summary["exact"]:
        raise typer.Exit(1)


@app.command(context_settings=DASHED_OVERRIDES)
def bench(
    overrides: Overrides = None,
    steps: Annotated[
        int | None,
        typer.Option(help="How many steps to time, after one to warm up.", show_default="3 on a CPU, 10 on a GPU"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a few steps of your run, stock and packed, on this machine. Nothing is saved."""
    with command(as_json) as output:
        recipe = read_recipe(overrides or [])
        from snugpack.commands.bench.comparison import compare
        from snugpack.commands.bench.figures import screen

        summary = compare(recipe, steps)
        output.show(summary, screen(summary))


@app.command(context_settings=DASHED_OVERRIDES)
def generate(overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Answer or draw prompt="...", or answer the first prompts of data.eval or data.train, with a trained model."""
    with command(as_json, verbose) as output:
        recipe, named = recipe_after_training(overrides), is_typed("model.name", overrides)
        from snugpack.commands.generate import answers
        from snugpack.run.finding import with_trained_model
        from snugpack.run.trained import draws_pictures

        if draws_pictures(recipe):
            from snugpack.commands.draw import draw

            drawn = draw(recipe, named=named, run_named=is_typed("training.output_dir", overrides))
            output.show(drawn, printable("\n".join(drawn["pictures"])))
            return
        results = answers(with_trained_model(recipe, named=named))
        if recipe.prompt is not None:
            output.show(results[0], printable(results[0]["completion"]))
        else:
            text = "\n\n".join(f"{result['prompt']}\n>>> {result['completion']}" for result in results)
            output.show({"rows": results}, printable(text))


@app.command("eval", context_settings=DASHED_OVERRIDES)
def evaluate(overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Give a saved model's loss and exact matches, as in: snugpack eval model.name=runs/units data.eval=test.csv"""
    with command(as_json, verbose) as output:
        recipe = recipe_after_training(overrides)
        from snugpack.commands import evaluate
        from snugpack.run.finding import with_trained_model

        summary = evaluate.evaluate(with_trained_model(recipe, named=is_typed("model.name", overrides)))
        output.show(summary, evaluate.screen(summary))


@app.command(context_settings=DASHED_OVERRIDES)
def merge(overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Merge an adapter into its base model, as in: snugpack merge model.name=runs/units"""
    with command(as_json, verbose) as output:
        recipe = recipe_after_training(overrides)
        from snugpack.commands import merge
        from snugpack.run.finding import with_trained_model

        # Without model.name, and in a recipe's file, training.output_dir is where the adapter is.
        named = is_typed("model.name", overrides)
        out = recipe.training["output_dir"] if named and is_typed("training.output_dir", overrides) else None
        output.show(merge.merge(with_trained_model(recipe, named=named), out))


@app.command(context_settings=DASHED_OVERRIDES)
def pack(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Write data.train as Parquet, in packs of data.max_length tokens."""
    with command(as_json) as output:
        recipe = read_recipe(overrides or [])
        from snugpack.commands.pack import export

        summary = export(recipe)
        output.show(summary, summary_table({**summary, "fill": f"{summary['fill']:.2%}"}))


app.add_typer(gist.app, name="gist")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"snugpack {version('snugpack')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text may hold what the terminal cannot
    app(prog_name="snugpack")

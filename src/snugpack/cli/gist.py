import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from snugpack.cli.common import (
    DASHED_OVERRIDES,
    AsJson,
    Overrides,
    Verbose,
    command,
    expanded,
    is_typed,
    recipe_after_training,
)
from snugpack.cli.training import run_training
from snugpack.errors import SnugpackError
from snugpack.report.terminal import printable, summary_table
from snugpack.settings.recipe import Recipe

app = typer.Typer(help="Compress the documentation of tools into gist tokens.", no_args_is_help=True)


@app.command(context_settings=DASHED_OVERRIDES)
def learn(overrides: Overrides = None, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Shrink tools=FILE.json into a few tokens each, in a copy of model.name=MODEL that any server runs."""
    run_training([*(overrides or []), "task=tools"], as_json, verbose)


@app.command()
def convert(
    source: Annotated[
        Path, typer.Argument(metavar="SGD_DIR", help="The Schema-Guided Dialogue dataset, unpacked.", callback=expanded)
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where train.json, dev.json and test.json go.", callback=expanded)
    ],
    word: Annotated[Literal["shuffle=dialogue", "shuffle=sample"] | None, typer.Argument(hidden=True)] = None,
    dataset_name: Annotated[
        Literal["sgd", "sgd_x"], typer.Option("--dataset_name", help="sgd_x writes the folders v1 to v5.")
    ] = "sgd",
    use_index: Annotated[bool, typer.Option("--use_index", help="Shuffled ids for slots and values.")] = False,
    json_instruction: Annotated[bool, typer.Option("--json_instruction", help="Documentation as JSON.")] = False,
    add_prompt: Annotated[
        Literal["v1"] | None, typer.Option("--add_prompt", help="Quote the dialogue and ask for the call.")
    ] = None,
    shuffle: Annotated[Literal["dialogue", "sample"], typer.Option(help="How often ids are drawn.")] = "dialogue",
    seed: Annotated[int, typer.Option(help="Seeds the ids.")] = 0,
    other_functions: Annotated[
        int, typer.Option("--other_functions", min=0, max=64, help="Offer the service's functions and this many more.")
    ] = 0,
    no_calls: Annotated[bool, typer.Option("--no_calls", help="Also write turns that need no call.")] = False,
    meaningless_names: Annotated[
        float, typer.Option("--meaningless_names", min=0, max=1, help="The share of dialogues with numbers for names.")
    ] = 0.0,
    dialogues_per_draw: Annotated[
        int, typer.Option("--dialogues_per_draw", min=1, help="Dialogues of a service that share documentation.")
    ] = 1,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are already there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Turn SGD or SGD-X into samples in the D3ST format."""
    with command(as_json) as output:
        from snugpack.gist.data import sgd

        how = sgd.Conversion(
            dataset_name=dataset_name,
            use_index=use_index,
            json_instruction=json_instruction,
            add_prompt=add_prompt,
            shuffle="sample" if word == "shuffle=sample" else shuffle,
            seed=seed,
            other_functions=other_functions,
            no_calls=no_calls,
            meaningless_names=meaningless_names,
            dialogues_per_draw=dialogues_per_draw,
        )
        if how.shuffle == "sample" and dialogues_per_draw > 1:
            raise SnugpackError("--shuffle=sample draws for each sample, so --dialogues_per_draw cannot be given too.")
        counts = sgd.convert(source, out, how, overwrite=overwrite)
        output.show(counts, printable("\n".join(f"{count:>9,} samples in {path}" for path, count in counts.items())))


@app.command("eval", context_settings=DASHED_OVERRIDES)
def evaluate(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Decode dev or test from compressed documentation, print the scores, and write the predictions."""
    with command(as_json) as output:
        recipe = _recipe(overrides or [])

        from snugpack.commands.gist import score

        summary = score(recipe)
        output.show(summary, summary_table({name: value for name, value in summary.items() if value is not None}))


@app.command(context_settings=DASHED_OVERRIDES)
def compress(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Compress tools=FILE.json into gist.file=FILE.safetensors, with model.name=CHECKPOINT."""
    with command(as_json) as output:
        recipe = _recipe(overrides or [])

        from snugpack.commands import gist

        summary = gist.compress(recipe)
        output.show(summary, summary_table(summary | {"functions": ", ".join(summary["functions"])}))


@app.command(context_settings=DASHED_OVERRIDES)
def call(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Write the calls, or that of function=NAME, for prompt="..." or dialogue=FILE.json, from gist.file=FILE."""
    with command(as_json) as output:
        recipe = _recipe(overrides or [])

        from snugpack.commands import gist

        written = gist.call(recipe)
        calls = [
            {"name": one.name, "arguments": None if written.fault else one.arguments}
            for one in written.calls or [written]
        ]
        output.show(asdict(written), printable("\n".join(json.dumps(one, ensure_ascii=False) for one in calls)))
        if written.fault:
            what = "an invalid call" if len(written.calls) > 1 else "no valid call"
            raise SnugpackError(f"The model wrote {what} ({written.fault}): {written.text}")


def _recipe(overrides: list[str]) -> Recipe:
    """A model that is named on the command line wins over what the recipe trained."""
    recipe = recipe_after_training(overrides)
    if is_typed("model.name", overrides):
        return recipe

    from snugpack.commands.gist import with_checkpoint

    return with_checkpoint(recipe)

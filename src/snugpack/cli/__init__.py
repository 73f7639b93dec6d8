"""The ``snugpack`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from snugpack.cli import bench, demo, evaluate, generate, gist, merge, pack, plan, train, verify
from snugpack.cli.common import DASHED_OVERRIDES

app = typer.Typer(
    help="The same training run, faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command(context_settings=DASHED_OVERRIDES)(plan.plan)
app.command(context_settings=DASHED_OVERRIDES)(train.train)
app.command(context_settings=DASHED_OVERRIDES)(verify.verify)
app.command(context_settings=DASHED_OVERRIDES)(bench.bench)
app.command(context_settings=DASHED_OVERRIDES)(generate.generate)
app.command("eval", context_settings=DASHED_OVERRIDES)(evaluate.evaluate)
app.command(context_settings=DASHED_OVERRIDES)(merge.merge)
app.command(context_settings=DASHED_OVERRIDES)(pack.pack)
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

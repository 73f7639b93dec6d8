from pathlib import Path
from typing import Annotated

import typer

from snugpack.cli.common import AsJson, Overrides, command, expanded
from snugpack.errors import SnugpackError
from snugpack.notices import logger

Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", callback=expanded, help="Also write a page with pictures.")
]


def plan(overrides: Overrides = None, report: Report = None, as_json: AsJson = False) -> None:
    """Show what training would do, without loading any weights."""
    with command(as_json) as output:
        from snugpack.recipe import read_recipe

        recipe = read_recipe(overrides or [])
        if report is not None and report.suffix.lower() not in (".html", ".htm"):
            raise SnugpackError(f"--report writes a page, so its file must end in .html, unlike {report}.")

        from snugpack.tasks.arguments import training_arguments
        from snugpack.tasks.job import find_task

        task = find_task(recipe)
        preview = task.preview(recipe, training_arguments(recipe, task.defaults(recipe)))
        if report is not None:
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text(preview.page(), encoding="utf-8")
            logger.info(f"Wrote {report}.")
        output.show(preview.summary, preview.screen)

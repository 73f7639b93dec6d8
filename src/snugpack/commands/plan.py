"""``snugpack plan``: what training would do, without loading any weights."""

from pathlib import Path

from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.report.page import Preview
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import find_task


def preview(recipe: Recipe, report: Path | None) -> Preview:
    """``report`` is where to write the page."""
    if report is not None and report.suffix.lower() not in (".html", ".htm"):
        raise SnugpackError(f"--report writes a page, so its file must end in .html, unlike {report}.")
    shown = find_task(recipe).preview()
    if report is not None:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(shown.page(), encoding="utf-8")
        logger.info(f"Wrote {report}.")
    return shown

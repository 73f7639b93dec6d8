"""Self-contained pages. Every value is escaped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.console import RenderableType

from snugpack.report.terminal import spelt


def render(template_name: str, **values: Any) -> str:
    environment = Environment(loader=PackageLoader("snugpack.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["spelt"] = spelt
    return environment.get_template(template_name).render(**values)


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What ``snugpack plan`` shows: as JSON, in the terminal, and as a page."""

    summary: dict[str, Any]
    screen: RenderableType
    page: Callable[[], str]

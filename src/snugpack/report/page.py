"""Self-contained pages. Every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from snugpack.report.terminal import spelt


def render(template_name: str, **values: Any) -> str:
    environment = Environment(loader=PackageLoader("snugpack.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["spelt"] = spelt
    return environment.get_template(template_name).render(**values)

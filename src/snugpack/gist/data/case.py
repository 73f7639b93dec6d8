"""One answer to learn or to score, whichever kind of file it came from."""

from dataclasses import dataclass, field
from typing import Any

from snugpack.gist.data.tools import Tool


@dataclass(frozen=True)
class Expected:
    """A call that the answer has to make."""

    name: str
    forms: dict[str, list[Any]]  # what counts as right for each argument, by its real name


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Case:
    uid: str
    where: str  # as in "train.json, row 812"
    tools: tuple[Tool, ...]  # on offer. Only with their names kept can there be several, or other than one call
    dialogue: str
    answer: str
    calls: list[Expected] = field(default_factory=list)
    group: int | None = None  # for its row's value in data.split_by
    service: str | None = None
    seen: bool | None = None  # whether the service is among those of training
    category: str | None = None  # of a question in BFCL's layout, which is scored by BFCL's rules

    @property
    def tool(self) -> Tool:
        """The one that is called first, or else the first on offer."""
        called = (tool for call in self.calls for tool in self.tools if tool.signature.name == call.name)
        return next(called, self.tools[0])

"""What a row says, whatever its layout was, before it is tokenised."""

from dataclasses import dataclass, field
from typing import Any

from snugpack.plan.sample import TokenPath

Message = dict[str, Any]
"""A ``role`` (system, user, assistant or tool) and its ``content``: text, or text and image parts if it has a picture.

An assistant's may have ``reasoning_content``, ``tool_calls``, and a ``weight`` of 0 if it is not to be learnt. A tool's
may have ``name`` and ``tool_call_id``. Any other key goes to the template as it is.
"""


@dataclass(frozen=True)
class Plain:
    """Text without a template. With no prompt, every token is supervised."""

    prompt: str | None
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    context: int = 0  # leading messages that are not supervised, whoever speaks
    template_args: dict[str, Any] = field(default_factory=dict)

    @property
    def answers(self) -> list[int]:
        """The places of the turns that are learnt. One that opens the chat has no prompt, and is only context."""
        places = range(max(1, self.context), len(self.messages))
        return [n for n in places if self.messages[n]["role"] == "assistant" and self.messages[n].get("weight") != 0]

    @property
    def pictures(self) -> list[str | bytes]:
        """The path or the encoded bytes that each image part holds under ``image``."""
        lists = (message["content"] for message in self.messages if isinstance(message["content"], list))
        return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


@dataclass(frozen=True)
class Tokens:
    paths: list[TokenPath]  # several are the samples of a pack


Example = Plain | Chat | Tokens

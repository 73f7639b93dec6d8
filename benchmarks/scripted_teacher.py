"""A random model makes no valid call. Where one has to stand in for a teacher, its answers are replaced by these."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from snugpack.models.writing import Limits, write_answers

_WRITTEN = 8
_REQUEST = re.compile(r"use (tool\d+) for (\d+)")


def numbered_tools(count: int) -> list[dict[str, Any]]:
    number = {"type": "integer", "description": "How many there are", "maximum": 9999}
    parameters = {"type": "object", "properties": {"count": number}, "required": ["count"]}
    functions = ({"name": f"tool{n}", "description": f"Does job {n}.", "parameters": parameters} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


def answer_to(prompt: str, number: int) -> str:
    """Answer in Qwen's form, as a model that knows ``numbered_tools`` would."""
    last = prompt.rpartition("<|im_start|>user\n")[2]
    if "Write what a user" in last:
        return f" use {last.partition(':')[0]} for {number % 9999}"
    if "Write one short message" in last:
        return f"hello {number}"
    offered = [found for found in _REQUEST.findall(last) if f'"{found[0]}"' in prompt or "<|tool_" in prompt]
    calls = (json.dumps({"name": name, "arguments": {"count": int(count)}}) for name, count in offered)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) or "no"


@contextmanager
def scripted(tokenizer: Any, answer: Callable[[str, int], str] = answer_to) -> Iterator[None]:
    """The model still writes a few tokens for each prompt. ``tokenizer`` is the base's."""
    numbers = itertools.count()

    def spelt(prompt: Sequence[int]) -> str:
        old = [token for token in prompt if token < len(tokenizer)]
        return ("<|tool_" if len(old) < len(prompt) else "") + tokenizer.decode(old)

    def write(model: Any, prompts: Sequence[Sequence[int]], limits: Limits, advance: Any) -> list[list[int]]:
        texts = map(spelt, prompts)
        answers = [
            [*tokenizer.encode(answer(text, next(numbers)), add_special_tokens=False), limits.ends[0]] for text in texts
        ]
        write_answers(model, prompts, Limits(ends=(), most=_WRITTEN), advance)
        return answers

    with patch("snugpack.tasks.tools.write_answers", write):
        yield

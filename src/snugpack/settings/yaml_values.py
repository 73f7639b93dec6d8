"""YAML as plain text values, within limits of size and nesting."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from snugpack.errors import SnugpackError

MOST_BYTES, MOST_KEYS, MOST_DEPTH = 1 << 20, 10_000, 16
QUOTES_ADVICE = "In a recipe, a number needs to be without quotes."
_PLAIN_WORD = re.compile(r"(?!(true|false|yes|no|on|off|null|none)$)[a-z_/][\w./-]*", re.IGNORECASE)


class Quoted(str):
    """A value that was written in quotes or as a block, and so is meant as text."""


def read_assignments(path: Path) -> list[tuple[str, Any]]:
    """Return a recipe file's values, each with its dotted key."""
    if not path.is_file():
        hint = f" If it holds a model, write model.name={path}." if path.is_dir() else ""
        raise SnugpackError(f"{path} is neither a recipe file nor KEY=VALUE.{hint}")
    if path.stat().st_size > MOST_BYTES:
        raise SnugpackError(f"{path} is over 1 MB, so it is no recipe. Give data as data.train={path}.")
    document = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(document, dict):
        raise SnugpackError(f"{path} must hold keys and values, as in 'model:' with '  name: ...' below it.")

    def flatten(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.")
            elif value != "" or isinstance(value, Quoted):  # a key with nothing after it is left out
                yield f"{prefix}{key}", value

    return list(flatten(document, ""))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Return lists and mappings of strings."""
    count = 0

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        count += 1
        _check_limits(count, depth, source)  # again, since an alias repeats what it points to
        if isinstance(node, yaml.ScalarNode):
            return Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                raise SnugpackError(f"{source}, line {key.start_mark.line + 1}: the key {key.value} appears twice.")
            mapping[key.value] = build(value, depth + 1)
        return mapping

    try:
        _check_while_reading(text, source)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SnugpackError(f"{source}{line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise SnugpackError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    return root and build(root, 0)


def as_yaml(fields: dict[str, Any]) -> str:
    """Write values so that they are read back as they are: all text is quoted, apart from plain words and paths."""
    return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN_WORD.fullmatch(text) else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def _check_while_reading(text: str | bytes, source: str) -> None:
    """Stop at the first value that is past a limit, before anything is built."""
    nodes = depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        nodes += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(nodes // 2, depth - 1, source)  # each value may have a key


def _check_limits(values: int, depth: int, source: str) -> None:
    if values > MOST_KEYS or depth > MOST_DEPTH:
        raise SnugpackError(f"{source} has over {MOST_KEYS:,} values, or nests more than {MOST_DEPTH} deep.")

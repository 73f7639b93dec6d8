"""YAML as plain text values, within limits of size and nesting."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from snugpack.errors import SnugpackError

MOST_BYTES, MOST_KEYS, MOST_DEPTH = 1 << 20, 10_000, 16


def read_assignments(path: Path) -> list[tuple[str, Any]]:
    """A recipe file's values, each with its dotted key."""
    if not path.is_file():
        hint = f" If it holds a model, write model.name={path}." * path.is_dir()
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
            elif value != "":  # a key with nothing after it
                yield f"{prefix}{key}", value

    return list(flatten(document, ""))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Lists and mappings of strings."""
    count = 0

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        if (count := count + 1) > MOST_KEYS or depth > MOST_DEPTH:
            raise SnugpackError(f"{source} has over {MOST_KEYS:,} values, or nests more than {MOST_DEPTH} deep.")
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return node.value
        mapping = {}
        for key, value in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                raise SnugpackError(f"{source}, line {key.start_mark.line + 1}: the key {key.value} appears twice.")
            mapping[key.value] = build(value, depth + 1)
        return mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SnugpackError(f"{source}{line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise SnugpackError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise SnugpackError(f"{source} nests more than {MOST_DEPTH} deep.") from None
    return root and build(root, 0)

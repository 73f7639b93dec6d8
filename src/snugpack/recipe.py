"""A YAML recipe and KEY=VALUE overrides into settings.

Every value is read as text and then converted by the type of its key. So ``packing.mode=off`` is not a boolean,
``2e-5`` is a number, and a prompt stays as typed whatever it contains.
"""

import dataclasses
import os
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from snugpack.errors import SnugpackError, nearest
from snugpack.settings.diffusion import parse_size
from snugpack.settings.recipe import Recipe
from snugpack.settings.values import BOOLEANS, NULLS, alternatives, as_number, read_text, untyped, wanted, with_literals
from snugpack.settings.yaml_values import Quoted, parse_yaml, read_assignments
from snugpack.tasks import TASKS

ALIASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "training.gist.add_ctg_val_gist_token": lambda value: {
        "gist.mode": "hd" if _convert(value, bool, "training.gist.add_ctg_val_gist_token") else "slots"
    },
    "training.gist.inbatch_reconstruct_ratio": lambda value: {"gist.reconstruct": value},
    "training.gist.num_gist_tokens": lambda value: {"gist.k": value},
    "training.eval_on_test": lambda value: {"gist.eval_on_test": value},
    "model.lora.r": lambda value: {"model.lora.rank": value},
    "model.lora.lora_alpha": lambda value: {"model.lora.alpha": value},
    "model.lora.lora_dropout": lambda value: {"model.lora.dropout": value},
    "model.lora.target_modules": lambda value: {"model.lora.targets": value},
    "data.max_pixels": lambda value: {"data.max_pixels": _area(value)},
    "tools": lambda value: {"gist.tools": value},
    "function": lambda value: {"gist.function": value},
    "offer": lambda value: {"gist.offer": value},
    "dialogue": lambda value: {"gist.dialogue": value},
}
"""Other names that users type: for the value given, the keys and values that they stand for."""

# A leading ~ is expanded in these. model.name is expanded where it is opened: stored DPO scores are keyed on its text.
_PATHS = {
    "model.cache_dir",
    *(f"data.{name}" for name in ("train", "eval", "chat_template", "regularisation")),
    *(f"training.{name}" for name in ("output_dir", "resume_from_checkpoint", "deepspeed", "fsdp_config")),
    "training.accelerator_config",
    *(f"gist.{name}" for name in ("predictions", "tools", "file", "dialogue")),
    "generate.image",
    *("generate.out", "model.pipeline", "model.lora.weights", "diffusion.embedding"),
    "pack.out",
}
_NAMED = {
    "data.train",
    "data.eval",
    "data.weights",
    "data.at_least",
}  # the keys below these are names that the user chooses


def read_recipe(arguments: Sequence[str]) -> Recipe:
    """``arguments`` is an optional YAML file followed by overrides; a later value wins."""
    values: dict[str, Any] = {}
    for key, value in _assignments(arguments):
        values.update(ALIASES[key](value) if key in ALIASES else {key: value})
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise SnugpackError(f"{key} lies inside {section}, which has already been given a value.")
        node[name] = value
    training = tree.pop("training", {})
    return Recipe(**_fields(Recipe, tree, ""), training=_training(training))


def _assignments(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for place, word in enumerate(arguments):
        key, equals, value = word.partition("=")
        path = Path(os.path.expanduser(word))
        if place == 0 and (not equals or (path.suffix in (".yaml", ".yml") and os.path.isfile(path))):
            yield from read_assignments(path)
        elif equals:
            yield key.lstrip("-").strip(), value
        else:
            raise SnugpackError(
                f"{word!r} is not KEY=VALUE. A recipe file comes first, and text with spaces needs quotes."
            )


def _area(value: Any) -> Any:
    """``1024x1024`` stands for its area."""
    if not isinstance(value, str):
        return value
    size = parse_size(value)
    if size:
        return str(size[0] * size[1])
    if as_number(value) is None and value.strip().lower() not in (*NULLS, "none"):
        raise SnugpackError(f"data.max_pixels={value} is not valid: it takes a size, as in 512x768, or an area.")
    return value


def _training(given: Any) -> dict[str, Any]:
    if not given:
        return {}
    fields = _fields(_training_arguments(), given, "training.")
    if "fsdp" in fields:  # declared as text, but documented as a switch
        fields["fsdp"] = BOOLEANS.get(str(fields["fsdp"]).lower(), fields["fsdp"])
    return fields


def _training_arguments() -> Any:
    """Importing transformers takes seconds, which a recipe without ``training.*`` is spared."""
    from transformers import TrainingArguments

    return TrainingArguments


def _fields(section: Any, given: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        example = next(_keys(section, prefix))
        raise SnugpackError(f"{prefix[:-1]} is a section. Set one of its keys, such as {example}.")
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(section) if field.init}
    if section is Recipe:
        kinds["task"] = Literal[tuple(TASKS)]
    _check_names(given, kinds, prefix)
    kept = {name: value for name, value in given.items() if not _asks_for_default(value, kinds[name], prefix + name)}
    return {name: _convert(value, with_literals(kinds[name]), prefix + name) for name, value in kept.items()}


def _asks_for_default(value: Any, kind: Any, key: str) -> bool:
    """Whether this is null or empty, for a key that has no use for those."""
    if not isinstance(value, str) or dataclasses.is_dataclass(kind):
        return False
    takes = alternatives(kind)
    if isinstance(value, Quoted) and not value:
        return str not in takes or _is_path(key)
    is_free_text = kind is str or (str in takes and isinstance(value, Quoted))
    return value.strip().lower() in NULLS and not is_free_text and type(None) not in takes


def _convert(value: Any, kind: Any, key: str) -> Any:
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(**_fields(kind, value, f"{key}."))
    if kind is Any:
        return untyped(value)
    takes = alternatives(kind)
    if isinstance(value, str):
        value = _with_structure(value, takes, key)
    if isinstance(value, str):
        return str(value) if key == "prompt" else read_text(value, kind, key)
    if isinstance(value, list) and list in takes:
        return [_convert(item, (get_args(takes[list]) or [Any])[0], key) for item in value]
    if isinstance(value, dict) and key in _NAMED:
        return {name: _convert(item, get_args(takes[dict])[1], f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, dict) and dict in takes:
        return untyped(value)
    raise SnugpackError(f"{key} takes {wanted(kind)}, not a {'list' if isinstance(value, list) else 'section'}.")


def _with_structure(text: str, takes: Container[Any], key: str) -> Any:
    """Return the list or the mapping that the text stands for under this key, or else the text."""
    is_path = _is_path(key)
    if is_path and text != "~":  # by itself, ~ is YAML's null
        text = type(text)(os.path.expanduser(text))
    names_a_file = is_path and os.path.exists(text)  # a file's name may hold commas and brackets
    is_mapping = key.startswith("training.") and dict in takes and text.startswith("{")  # as transformers takes it
    if str in takes and (names_a_file or (isinstance(text, Quoted) and not is_mapping)):
        return Quoted(text) if list in takes else text
    is_closed = str not in takes or text.rstrip().endswith(("]", "}"))  # unlike [ab]*.csv
    if text.startswith(("[", "{")) and is_closed and (list in takes or dict in takes):
        return parse_yaml(text, key)
    is_null = type(None) in takes and text.strip().lower() in (*NULLS, "none")
    if list in takes and not is_null and ("," in text or str not in takes):
        return [item.strip() for item in text.split(",")]
    return text


def _is_path(key: str) -> bool:
    return key in _PATHS or key.startswith(("data.train.", "data.eval."))


def _check_names(given: dict[str, Any], known: Container[str], prefix: str) -> None:
    for name, value in given.items():
        if name not in known:
            while isinstance(value, dict) and value:
                inner, value = next(iter(value.items()))
                name += f".{inner}"
            raise SnugpackError(f"Unknown key {prefix}{name}.{_suggestion(prefix + name)}")


def _keys(section: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        elif field.init:
            yield prefix + field.name


def _suggestion(key: str) -> str:
    keys = [*_keys(Recipe, ""), *_keys(_training_arguments(), "training."), *ALIASES]
    misplaced = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return nearest(key, misplaced) or nearest(key, keys) or nearest(f"training.{key}", keys)

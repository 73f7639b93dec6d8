"""A YAML recipe and KEY=VALUE overrides into settings.

Every value is read as text and then converted by the type of its key. So ``packing.mode=off`` is not a boolean,
``2e-5`` is a number, and a prompt stays as typed whatever it contains.
"""

import ast
import dataclasses
import enum
import math
import os
import types
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from snugpack.errors import SnugpackError, nearest
from snugpack.settings.diffusion import parse_size
from snugpack.settings.recipe import Recipe
from snugpack.settings.yaml_values import parse_yaml, read_assignments

ALIASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "training.gist.add_ctg_val_gist_token": lambda value: {
        "gist.mode": "hd" if boolean(value, "training.gist.add_ctg_val_gist_token") else "slots"
    },
    "training.gist.inbatch_reconstruct_ratio": lambda value: {"gist.reconstruct": value},
    "training.gist.num_gist_tokens": lambda value: {"gist.k": value},
    "training.eval_on_test": lambda value: {"gist.eval_on_test": value},
    "training.early_stopping_patience": lambda value: {"early_stopping.patience": value},
    "training.early_stopping_threshold": lambda value: {"early_stopping.threshold": value},
    "model.lora.r": lambda value: {"model.lora.rank": value},
    "model.lora.lora_alpha": lambda value: {"model.lora.alpha": value},
    "model.lora.lora_dropout": lambda value: {"model.lora.dropout": value},
    "model.lora.target_modules": lambda value: {"model.lora.targets": value},
    "model.lora.rslora": lambda value: {"model.lora.use_rslora": value},
    "model.lora.dora": lambda value: {"model.lora.use_dora": value},
    "data.max_pixels": lambda value: {"data.max_pixels": _area(value)},
    "data.regularization": lambda value: {"data.regularisation": value},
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
_NULLS = ("null", "~")
_NAMED = {"data.train", "data.eval", "data.weights"}  # the keys below these are names that the user chooses
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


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


def boolean(value: Any, key: str) -> bool:
    return _convert(value, bool, key)


def _area(value: Any) -> Any:
    """``1024x1024`` stands for its area."""
    if isinstance(value, str) and (size := parse_size(value)):
        return str(size[0] * size[1])
    if isinstance(value, str) and _number(value) is None and value.strip().lower() not in (*_NULLS, "none"):
        raise SnugpackError(f"data.max_pixels={value} is not valid: it takes a size, as in 512x768, or an area.")
    return value


def _assignments(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for place, word in enumerate(arguments):
        key, equals, value = word.partition("=")
        path = Path(os.path.expanduser(word))
        if place == 0 and (not equals or (path.suffix in (".yaml", ".yml") and os.path.isfile(path))):
            yield from read_assignments(path)
        elif equals:
            yield key.lstrip("-+").strip(), value
        else:
            raise SnugpackError(
                f"{word!r} is not KEY=VALUE. A recipe file comes first, and text with spaces needs quotes."
            )


def _training(given: Any) -> dict[str, Any]:
    if not given:
        return {}
    if isinstance(given, dict) and _training_names():
        _check_names(given, _training_names(), "training.")
    from transformers import TrainingArguments

    fields = _fields(TrainingArguments, given, "training.")
    if "fsdp" in fields:  # declared as text, but documented as a switch
        fields["fsdp"] = _BOOLEANS.get(str(fields["fsdp"]).lower(), fields["fsdp"])
    return fields


def _fields(kind: Any, given: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise SnugpackError(f"{prefix[:-1]} is a section. Set one of its keys, such as {next(_keys(kind, prefix))}.")
    known = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    _check_names(given, known, prefix)
    kept = {name: value for name, value in given.items() if not _asks_for_default(value, known[name])}
    return {name: _convert(value, known[name], prefix + name) for name, value in kept.items()}


def _asks_for_default(value: Any, kind: Any) -> bool:
    """Whether this is null, for a key that cannot be ``None`` and is neither a section nor free text."""
    spelt = isinstance(value, str) and value.strip().lower() in _NULLS
    return spelt and kind is not str and type(None) not in get_args(kind) and not dataclasses.is_dataclass(kind)


def _check_names(given: dict[str, Any], known: Container[str], prefix: str) -> None:
    for name, value in given.items():
        if name not in known:
            while isinstance(value, dict) and value:
                inner, value = next(iter(value.items()))
                name += f".{inner}"
            raise SnugpackError(f"Unknown key {prefix}{name}.{_suggestion(prefix + name)}")


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        elif field.init:
            yield prefix + field.name


def _suggestion(key: str) -> str:
    keys = [*_keys(Recipe, ""), *(f"training.{name}" for name in _training_names()), *ALIASES]
    misplaced = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return nearest(key, misplaced) or nearest(key, keys) or nearest(f"training.{key}", keys)


@cache
def _training_names() -> list[str]:
    """Read from the source, since importing transformers would make a mistyped key wait for several seconds."""
    source = Path(str(distribution("transformers").locate_file("transformers/training_args.py")))
    for node in ast.parse(source.read_bytes()).body if source.exists() else ():
        if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments":
            return [ast.unparse(one.target) for one in node.body if isinstance(one, ast.AnnAssign)]
    return []


def _convert(value: Any, kind: Any, key: str) -> Any:
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(**_fields(kind, value, f"{key}."))
    options = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    origins = {get_origin(option) or option: option for option in options}
    is_path = key in _PATHS or key.startswith(("data.train.", "data.eval."))
    if isinstance(value, str) and is_path and value != "~":  # by itself, ~ is YAML's null
        value = os.path.expanduser(value)
        if list in origins and os.path.exists(value):  # a file's name may hold commas and brackets
            return value
    closed = isinstance(value, str) and (str not in origins or value.rstrip().endswith(("]", "}")))  # unlike [ab]*.csv
    if closed and value.startswith(("[", "{")) and origins.keys() & {list, dict}:
        value = parse_yaml(value, key)
    if isinstance(value, dict) and key in _NAMED:
        return {name: _convert(item, get_args(origins[dict])[1], f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, dict) and (dict in origins or Any in origins):
        return _untyped(value)
    if isinstance(value, list) and list in origins:
        return [_convert(item, (get_args(origins[list]) or [Any])[0], key) for item in value]
    if not isinstance(value, str):
        raise SnugpackError(
            f"{key} takes {_wanted(options)}, not a {'list' if isinstance(value, list) else 'section'}."
        )
    word = value.strip().lower()
    if type(None) in origins and key != "prompt" and (word in _NULLS or (word == "none" and str not in origins)):
        return None
    if bool in origins and word in _BOOLEANS:
        return _BOOLEANS[word]
    if (number := _number(word)) is not None:
        if int in origins and number == int(number):
            return int(number)
        if float in origins:
            return float(number)
    choices = {str(choice).lower(): choice for option in options for choice in _choices(option)}
    if word in choices:
        return choices[word]
    if not choices and str in origins and not (list in origins and "," in value):
        return value
    if list in origins:
        return _convert([item.strip() for item in value.split(",")], kind, key)
    if Any in origins:
        return _untyped(value)
    raise SnugpackError(f"{key}={value} is not valid: it takes {_wanted(options)}.")


def _choices(option: Any) -> Sequence[Any]:
    if isinstance(option, enum.EnumMeta):
        return [member.value for member in option]  # type: ignore[var-annotated]
    return get_args(option) if get_origin(option) is Literal else ()


def _wanted(options: Sequence[Any]) -> str:
    if choices := [str(choice) for option in options for choice in _choices(option)]:
        return f"one of {', '.join(choices)}"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "keys"}
    return " or ".join(words[origin] for option in options if (origin := get_origin(option) or option) in words)


def _number(word: str) -> int | float | None:
    try:
        number = float(word)
    except ValueError:
        return None
    return int(word) if word.isdecimal() else number if math.isfinite(number) else None


def _untyped(value: Any) -> Any:
    """Where no type is declared, numbers, booleans and null are told by their spelling."""
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if (number := _number(value)) is not None:
        return int(number) if value.lstrip("-").isdecimal() else number
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)

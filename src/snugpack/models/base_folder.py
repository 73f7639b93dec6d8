"""Make a saved model's folder its base's again, in all but what training has changed.

transformers writes configurations in its newest spelling and leaves out files that it does not read itself. Other
programs, such as llama.cpp's converter, know the publisher's spelling and need those files.
"""

import json
import re
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import list_repo_files
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from snugpack.files import read_json
from snugpack.models.config import has_tokenizer, load_config, load_tokenizer
from snugpack.models.source import as_stored, base_file, base_name
from snugpack.private.models import hub_errors
from snugpack.settings.model import Model

_WEIGHTS = "safetensors bin pt pth ckpt gguf onnx onnx_data h5 msgpack ot tflite nemo npz pkl index.json"
_DATA = "jsonl ndjson csv tsv parquet arrow xlsx xls gz zip tar xz zst log png jpg jpeg gif webp mp4 pdf ipynb"
_LEFT = (
    *(f"*.{ending}" for ending in f"{_WEIGHTS} {_DATA}".split()),
    *(".*", "readme.md", "params.json", "events.out.*"),  # these describe the base's weights
    *("recipe.yaml", "*results.json", "trainer_state.json", "snugpack*.json", "adapter_config.json"),  # or its run
)
_PARTS = "[0-9]_*"  # the folders of a sentence-transformers model's pooling
_TOKENS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_REWRITTEN = (CONFIG_NAME, "generation_config.json", "chat_template.jinja", *_TOKENS)
_SECRET = re.compile(r"(^|[_.-])(token|keys?|secrets?|credentials?|passwords?|kaggle)(\.\w+)?$|\.(key|pem|env)$")
_OF_A_MODEL = re.compile(r"config|token|tekken|vocab|merges|dict|modules|template|process|normali|licen|notice|policy")
_UNSAID = ("transformers_version", "is_local", "local_files_only", "name_or_path")
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def other_files(settings: Model) -> dict[str, Path]:
    """Return what the base's folder holds beside weights, configurations, and the tokens that transformers saves."""
    config = base_file(settings, CONFIG_NAME)
    assert config is not None  # the model has been built from it
    folder = config.parent
    if not Path(base_name(settings)).is_dir():
        with suppress(*hub_errors()):  # offline, the cache has what can be had
            for name in filter(_is_carried, list_repo_files(base_name(settings))):
                base_file(settings, name)
    files = (path for path in (*folder.iterdir(), *folder.glob(f"{_PARTS}/*")) if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in files}
    carried = {name: path for name, path in named.items() if _is_carried(name) and name not in _REWRITTEN}
    if not Path(base_name(settings)).is_dir():
        return carried
    return {name: path for name, path in carried.items() if not _may_be_private(path)}


def all_but_weights(settings: Model) -> dict[str, Path]:
    own = {name: base_file(settings, name) for name in (*_REWRITTEN, SAFE_WEIGHTS_INDEX_NAME)}
    return other_files(settings) | {name: path for name, path in own.items() if path}


def _may_be_private(file: Path) -> bool:
    """People keep data, notes, recipes and keys beside a model on their own disk."""
    name = file.name.lower()
    if _SECRET.search(name) or name.endswith((".yaml", ".yml")):
        return True
    if _OF_A_MODEL.search(name) or not name.endswith((".txt", ".md", ".json")):
        return False
    with suppress(ValueError):
        fields = json.loads(file.read_bytes()) if name.endswith(".json") else None
        return not isinstance(fields, dict) or any(isinstance(value, list | dict) for value in fields.values())
    return True


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        if not (folder / name).exists() or not path.samefile(folder / name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def write_config(config: Any, settings: Model, folder: Path, **added: Any) -> None:
    """Write the base's ``config.json`` with the fields in which ``config`` differs from it.

    Where that would not read back as ``config``, the file is written as transformers writes it.
    """
    path = base_file(settings, CONFIG_NAME)
    assert path is not None
    fields, wanted, first = read_json(path), _fields(config), _fields(load_config(as_stored(settings)))
    if not (config.architectures or [""])[0].endswith("ForSequenceClassification"):
        _keep_special_ids(wanted, first, settings)
    if wanted.get("id2label") != first.get("id2label"):
        fields.pop("num_labels", None)
    _apply(fields, first, wanted)
    _write(folder / CONFIG_NAME, fields)
    if wanted["model_type"] != first["model_type"] or not _reads_as(folder, config, wanted):
        fields = json.loads(config.to_json_string())
    _write(folder / CONFIG_NAME, fields | added)


def restore_tokenizer(settings: Model, folder: Path) -> None:
    """If the tokens that were saved in ``folder`` are the base's, put back its files, with any new template."""
    base, saved = as_stored(settings), folder / "tokenizer_config.json"
    if not (saved.exists() and (folder / "tokenizer.json").exists() and has_tokenizer(base)):
        return
    own = base_file(base, saved.name)
    if own is None:
        return
    with TemporaryDirectory() as again:
        load_tokenizer(base).save_pretrained(again)
        (first_rules, first), (rules, wanted) = _tokenizer_in(Path(again)), _tokenizer_in(folder)
    changed = [key for key in first | wanted if first.get(key) != wanted.get(key)]
    if rules != first_rules or any("token" in key for key in changed):
        return
    fields = read_json(own)
    if "chat_template" not in fields or (folder / "additional_chat_templates").is_dir():
        fields.pop("chat_template", None)
        first["chat_template"] = wanted["chat_template"]
    else:  # older programs read it there
        first["chat_template"] = fields["chat_template"]
    _apply(fields, first, wanted)
    copy_files({name: path for name in _TOKENS if (path := base_file(base, name))}, folder)
    _write(saved, fields)


def _is_carried(name: str) -> bool:
    return fnmatch(name, f"{_PARTS}/*") or not ("/" in name or any(fnmatch(name.lower(), one) for one in _LEFT))


def _fields(config: Any) -> dict[str, Any]:
    def said(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key.lstrip("_") not in _UNSAID}

    return json.loads(config.to_json_string(use_diff=False), object_hook=said)


def _keep_special_ids(wanted: dict[str, Any], first: dict[str, Any], settings: Model) -> None:
    """The trainer copies the tokenizer's into the configuration. Only a classifier reads one of them there."""
    for key in wanted.keys() & first.keys():
        if key in _SPECIAL_IDS and key not in settings.config:
            wanted[key] = first[key]
        elif key == "text_config" and wanted[key] and first[key]:
            _keep_special_ids(wanted[key], first[key], settings)
    for key in wanted.keys() - first.keys() - settings.config.keys():
        if key in (*_SPECIAL_IDS, "use_cache"):
            del wanted[key]


def _apply(fields: dict[str, Any], first: dict[str, Any], wanted: dict[str, Any], *, inner: bool = False) -> None:
    """Make in ``fields`` the changes that lead from ``first`` to ``wanted``."""
    for key, value in wanted.items():
        before = first.get(key)
        if value == before:
            continue
        if key == "dtype":
            names = fields.keys() & {"dtype", "torch_dtype"}
            fields |= dict.fromkeys(names or ([] if inner else ["dtype"]), value)
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(before, dict):
            own = fields.get(key, fields if key == "text_config" else {})  # older files have the text's fields on top
            _apply(own, before, value, inner=True)
        elif isinstance(fields.get(key), list) and isinstance(value, list) and value == (before or [])[: len(value)]:
            fields[key] = fields[key][: len(value)]
        else:
            fields[key] = value


def _reads_as(folder: Path, config: Any, wanted: dict[str, Any]) -> bool:
    def without_dtypes(read: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in read.items() if key != "dtype" and value is not None}
        return {key: without_dtypes(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return without_dtypes(_fields(type(config).from_pretrained(folder))) == without_dtypes(wanted)


def _tokenizer_in(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the rules that turn text into tokens, and the configuration with its template."""
    rules = read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
    fields = {key: value for key, value in read_json(folder / "tokenizer_config.json").items() if key not in _UNSAID}
    template = folder / "chat_template.jinja"
    return rules, fields | {"chat_template": template.read_text("utf-8") if template.exists() else None}


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

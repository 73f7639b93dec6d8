"""What a model brings to a chat: its template, or another's, and the tokens at which it stops."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snugpack.errors import SnugpackError
from snugpack.models.config import load_tokenizer
from snugpack.models.source import base_file, given_name
from snugpack.settings.model import Model

MOST_BYTES = 1 << 24  # a tokenizer_config.json lists thousands of tokens
_PROCESSOR_TEMPLATE = "chat_template.json"
_FILE_ENDINGS = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def choose_template(tokenizer: Any, settings: Model, name: str | None) -> None:
    """Give the tokenizer the template of ``data.chat_template``, or the processor's if only that knows pictures."""
    processors = _stored(settings, _PROCESSOR_TEMPLATE).get("chat_template")
    if name is not None:
        tokenizer.chat_template = _named_template(name, settings)
    elif processors and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = processors
    if processors:
        tokenizer.save_pretrained = partial(_save_for_processor, tokenizer, tokenizer.chat_template, name is not None)


def stop_ids(settings: Model, config: Any) -> list[int]:
    """By the generation configuration, or else the model's own."""
    ids = _stored(settings, "generation_config.json").get("eos_token_id")
    ids = getattr(config.get_text_config(), "eos_token_id", None) if ids is None else ids
    return [] if ids is None else np.atleast_1d(ids).tolist()


def processor_template_follows(adapter: Path, folder: Path) -> None:
    """A processor prefers its own file to the tokenizer's, so a merged model takes the adapter's if it has one."""
    if (adapter / _PROCESSOR_TEMPLATE).exists():
        shutil.copyfile(adapter / _PROCESSOR_TEMPLATE, folder / _PROCESSOR_TEMPLATE)


def _named_template(name: str, settings: Model) -> Any:
    path = Path(os.path.expanduser(name))
    try:
        if "{" in name and not os.path.exists(path):
            raise SnugpackError("it has to name a file or a model. Save the template's text in a file.")
        if path.is_file() or name.lower().endswith(_FILE_ENDINGS):
            if path.stat().st_size > MOST_BYTES:
                raise SnugpackError(f"the file is over the limit of {MOST_BYTES >> 20} MB.")
            text = path.read_text("utf-8-sig")
            template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
        else:
            other = replace(settings, name=name)
            template = load_tokenizer(other).chat_template or _stored(other, _PROCESSOR_TEMPLATE).get("chat_template")
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).removeprefix(f"Cannot load model.name={name}: ")
        raise SnugpackError(f"Cannot load data.chat_template={name:.80}: {reason}") from None
    if isinstance(template, list):  # as tokenizer_config.json holds several
        template = {entry["name"]: entry["template"] for entry in template}
    if "messages" not in str(template):
        raise SnugpackError(f"data.chat_template={name} has no chat template, which is Jinja that reads messages.")
    return template


def _stored(settings: Model, name: str) -> dict[str, Any]:
    """A JSON file of the model, or of an adapter's base."""
    own = Path(given_name(settings), name)
    path = own if own.is_file() else base_file(settings, name)
    try:
        return json.loads(path.read_text("utf-8")) if path else {}
    except ValueError as error:
        raise SnugpackError(f"{path} is not valid JSON: {error}") from None


def _save_for_processor(tokenizer: Any, loaded: Any, chosen: bool, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """A processor prefers its own file to the tokenizer's, so that file has to follow any change."""
    if (chosen or tokenizer.chat_template != loaded) and Path(folder, _PROCESSOR_TEMPLATE).exists():
        text = json.dumps({"chat_template": tokenizer.get_chat_template()}, indent=2)
        Path(folder, _PROCESSOR_TEMPLATE).write_text(text, encoding="utf-8")
    return type(tokenizer).save_pretrained(tokenizer, folder, *args, **kwargs)

"""Put the base beside an adapter that transformers would not load rightly alone.

For an adapter's folder, transformers takes the configuration, the tokenizer and the stop tokens from the base. So it
would run past a new end token, and know neither a new template, a classifier's classes nor added tokens. A folder that
also has a ``config.json`` it reads as a whole model, and then puts the adapter on that.

The base's weights lie in ``base/``, under an index that only that configuration names. A program that knows nothing of
adapters so finds no weights, and cannot take the untrained base for the result.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from snugpack.models.adapter_files import ADAPTER_WEIGHTS, head_fields
from snugpack.models.base_folder import all_but_weights, copy_files, write_config
from snugpack.models.base_weights import BaseWeights, Piece
from snugpack.models.chat import stop_ids
from snugpack.models.config import has_tokenizer, load_config, load_tokenizer, load_vocabulary
from snugpack.models.hollow import outline
from snugpack.models.shards import by_file, split, write_index, write_shard
from snugpack.models.source import BASE, as_stored, base_name, base_weight_files, tensor_names
from snugpack.settings.model import Model

_INDEX, _MAGNITUDES = "base.safetensors.index.json", "lora_magnitude_vector"


def saved_adapter(settings: Model, folder: Path) -> Model:
    return replace(as_stored(settings), name=str(folder))


def reason_for_base(adapter: Model) -> str | None:
    """Return what the adapter alone cannot tell transformers, if anything."""
    base = as_stored(adapter)
    if Path(base_name(adapter)).resolve() == Path(str(adapter.name), BASE).resolve():
        return "its base, once the folder moves"
    if has_tokenizer(adapter) and not (has_tokenizer(base) and _wording(adapter) == _wording(base)):
        return "its tokenizer or its chat template"
    config, classes = load_config(base), head_fields(Path(str(adapter.name))).get("id2label")
    if classes and classes != config.id2label:
        return "its classes"
    if load_vocabulary(adapter, config) != config.get_text_config().vocab_size:
        return "its added tokens"
    return None if set(stop_ids(adapter, config)) <= set(stop_ids(base, config)) else "its end token"


def _wording(settings: Model) -> tuple[object, ...]:
    tokenizer = load_tokenizer(settings)
    return tokenizer.chat_template, tokenizer.get_vocab(), tokenizer.eos_token


def save_magnitudes(folder: Path, staging: Path) -> None:
    """PEFT reads a DoRA's magnitudes under two names. It writes the one that transformers skips."""
    if any(name.endswith(_MAGNITUDES) for name in tensor_names(folder / ADAPTER_WEIGHTS)):
        tensors = load_file(folder / ADAPTER_WEIGHTS).items()
        renamed = {f"{name}.weight" if name.endswith(_MAGNITUDES) else name: tensor for name, tensor in tensors}
        save_file(renamed, staging / ADAPTER_WEIGHTS, {"format": "pt"})


def save_base(adapter: Model, staging: Path, **fields: Any) -> None:
    """Write into ``staging`` what has to join the adapter's folder. ``fields`` are set in the configuration."""
    model, files = outline(adapter), base_weight_files(adapter)
    folder = Path(str(adapter.name))
    if all(file.parent.resolve() == (folder / BASE).resolve() for file in files.values()):
        places = {name: f"{BASE}/{file.name}" for name, file in files.items()}  # the run has saved its own
        root = folder
    else:
        (staging / BASE).mkdir()
        is_grown = model.config.get_text_config().vocab_size != load_config(adapter).get_text_config().vocab_size
        places = _grown(BaseWeights(adapter, model), staging) if is_grown else _linked(files, staging)
        if not is_grown:  # so that it can stand in for the base
            copy_files(all_but_weights(adapter), staging / BASE)
        root = staging
    write_index(staging / _INDEX, places, root)
    config, own = model.config, load_config(adapter)
    config.architectures, config.dtype = [type(model).__name__], own.dtype
    config.update(fields)
    write_config(config, adapter, staging, transformers_weights=_INDEX)


def _linked(files: dict[str, Path], staging: Path) -> dict[str, str]:
    """A hard link takes no room, and outlives the file that it was made from."""
    for file in set(files.values()):
        try:
            os.link(file.resolve(), staging / BASE / file.name)
        except OSError:  # another disk, or one without links
            shutil.copyfile(file, staging / BASE / file.name)
    return {name: f"{BASE}/{file.name}" for name, file in files.items()}


def _grown(base: BaseWeights, staging: Path) -> dict[str, str]:
    """Only the files that hold embeddings are written anew."""

    def as_it_was(piece: Piece, name: str, tensor: Tensor) -> Tensor:
        return tensor.to(base.dtype_of(name))

    places: dict[str, str] = {}
    for file, pieces in by_file(base.pieces(base.resized(), base.read)).items():
        if not any(piece.changed for piece in pieces):
            places |= _linked({name: own for name, own in base.files.items() if own == file}, staging)
            continue
        for number, shard in enumerate(split(pieces, base.dtype.itemsize), 1):
            place = f"{BASE}/{file.stem}-{number}{file.suffix}"
            places |= dict.fromkeys(write_shard(staging / place, shard, as_it_was), place)
    return places

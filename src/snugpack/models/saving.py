"""Save a multimodal checkpoint whole: with its processor's files, and the tensors that its class does not load."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from snugpack.attach.model import stock_model
from snugpack.models.multimodal import is_multimodal, towers
from snugpack.models.source import base_file, base_name, tensor_names, weight_files
from snugpack.notices import say_once
from snugpack.settings.model import Model

# These are copied, since building a processor needs torchvision.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_TRAINED, _CARRIED = "model-trained.safetensors", "model-carried.safetensors"


def save_whole(model: Any, settings: Model) -> Any:
    """Make ``save_pretrained``, which the trainer calls for checkpoints too, add the rest of the base's files."""
    if not is_multimodal(model.config):
        return model
    files = [path for name in _PROCESSOR_FILES if (path := base_file(settings, name))]
    if not files and towers(stock_model(model)):
        say_once(f"Found no processor files for {base_name(settings)}, so the saved model has none either.")
    skipped = {} if settings.init == "random" or hasattr(model, "peft_config") else _skipped_tensors(model, settings)
    if skipped:
        say_once(f"{type(model).__name__} does not load {min(skipped)} or its like, so those are saved untrained.")
    stock = type(model).save_pretrained

    def save_pretrained(folder: str | Path, *, is_main_process: bool = True, **options: Any) -> None:
        stock(model, folder, is_main_process=is_main_process, **options)
        if is_main_process:
            for path in files:
                if path.parent.resolve() != Path(folder).resolve():
                    shutil.copyfile(path, Path(folder, path.name))
            _carry(skipped, Path(folder))

    model.save_pretrained = save_pretrained
    return model


def _skipped_tensors(model: Any, settings: Model) -> dict[str, Path]:
    """Those that transformers passes over by design, such as a head for multi-token prediction."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    weights = base_file(settings, SAFE_WEIGHTS_NAME) or base_file(settings, SAFE_WEIGHTS_INDEX_NAME)
    stored = weight_files(weights.parent) if weights else {}
    return {name: path for name, path in stored.items() if any(re.search(pattern, name) for pattern in patterns)}


def _carry(skipped: dict[str, Path], folder: Path) -> None:
    """They get a shard of their own, so that the trained weights are not written twice."""
    saved, tensors = weight_files(folder), {}
    for name in skipped.keys() - saved.keys():
        with safe_open(skipped[name], "pt") as stored:
            tensors[name] = stored.get_tensor(name)
    if not tensors or not saved:
        return
    save_file(tensors, folder / _CARRIED, metadata={"format": "pt"})
    shards = {name: path.name for name, path in saved.items()}
    if (single := folder / SAFE_WEIGHTS_NAME).exists():  # it would be read in place of the index
        shards = dict.fromkeys(tensor_names(single.replace(folder / _TRAINED)), _TRAINED)
    shards |= dict.fromkeys(tensors, _CARRIED)
    size = sum((folder / file).stat().st_size for file in set(shards.values()))
    index = {"metadata": {"total_size": size}, "weight_map": shards}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))

"""Save a model with all that it takes to use it elsewhere."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from snugpack.attach.model import replaced, stock_model
from snugpack.models.adapter_files import embedding_tensors, save_head
from snugpack.models.multimodal import is_multimodal, towers
from snugpack.models.source import base_file, base_name, given_name, tensor_names, weight_files
from snugpack.notices import say_once
from snugpack.private.models import skipped_tensor_patterns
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


def stop_at(model: Any, ends: Sequence[int]) -> list[int]:
    """Make ``generate`` stop at these tokens too. Returns those at which it did not."""
    if not ends:
        return []
    config = stock_model(model).generation_config
    own = [] if config.eos_token_id is None else np.atleast_1d(config.eos_token_id).tolist()
    added = [end for end in dict.fromkeys(ends) if end not in own]
    if added:
        config.eos_token_id = [*own, *added]
    return added


def save_whole(model: Any, settings: Model) -> Any:
    """Make ``save_pretrained``, which the trainer calls for checkpoints too, write what the stock one leaves out.

    An adapter gets its stop tokens or its classes. A multimodal model gets its processor's files, and the tensors
    that its class does not load.
    """
    inner, is_adapter = stock_model(model), hasattr(model, "peft_config")
    files, skipped = _multimodal_parts(model, settings) if is_multimodal(model.config) else ([], {})
    own_options = {"save_embedding_layers": _has_own_embeddings(model, settings)} if is_adapter else {}

    def save_pretrained(folder: str | Path, *, is_main_process: bool = True, **options: Any) -> None:
        with _as_saved(inner):
            type(model).save_pretrained(model, folder, is_main_process=is_main_process, **own_options | options)
        if not is_main_process:
            return
        if inner.can_generate():
            generation = deepcopy(inner.generation_config)
            if generation.use_cache is False:  # as a trainer left it in the base
                generation.use_cache = True
            generation.to_json_file(Path(folder, GENERATION_CONFIG_NAME), keys_to_pop=["compile_config"])
        if is_adapter and model.active_peft_config.task_type == "SEQ_CLS":
            save_head(inner.config, Path(folder))
        for path in files:
            if path.parent.resolve() != Path(folder).resolve():
                shutil.copyfile(path, Path(folder, path.name))
        _carry(skipped, Path(folder))

    model.save_pretrained = save_pretrained
    return model


@contextmanager
def _as_saved(model: Any) -> Iterator[None]:
    """The trainer turns the cache off, and the stock save refuses generation settings that publishers have shipped."""
    with ExitStack() as stack:
        stack.enter_context(replaced(model, "generation_config", GenerationConfig()))
        for config in model.config, model.config.get_text_config():
            if hasattr(config, "use_cache") and model.can_generate():
                stack.enter_context(replaced(config, "use_cache", True))
        yield


def _has_own_embeddings(adapted: Any, settings: Model) -> bool:
    """Whether the adapter came with frozen embeddings. Any others are the base's, grown as they are on loading."""
    stored = embedding_tensors(Path(given_name(settings))) if settings.is_adapter else {}
    trained = tuple(f"{name}.weight" for name in getattr(adapted.active_peft_config, "modules_to_save", None) or ())
    return any("lora_" not in name and not name.endswith(trained) for name in stored)


def _multimodal_parts(model: Any, settings: Model) -> tuple[list[Path], dict[str, Path]]:
    files = [path for name in _PROCESSOR_FILES if (path := base_file(settings, name))]
    if not files and towers(stock_model(model)):
        say_once(f"Found no processor files for {base_name(settings)}, so the saved model has none either.")
    skipped = {} if settings.init == "random" or hasattr(model, "peft_config") else _skipped_tensors(model, settings)
    if skipped:
        say_once(f"{type(model).__name__} does not load {min(skipped)} or its like, so those are saved untrained.")
    return files, skipped


def _skipped_tensors(model: Any, settings: Model) -> dict[str, Path]:
    """Those that transformers passes over by design, such as a head for multi-token prediction."""
    patterns = skipped_tensor_patterns(model)
    weights = base_file(settings, SAFE_WEIGHTS_NAME) or base_file(settings, SAFE_WEIGHTS_INDEX_NAME)
    stored = weight_files(weights.parent) if weights else {}
    return {name: path for name, path in stored.items() if any(re.search(pattern, name) for pattern in patterns)}


def _carry(skipped: dict[str, Path], folder: Path) -> None:
    """They get a shard of their own, so that the trained weights are not written twice."""
    saved, tensors = weight_files(folder) if skipped else {}, {}
    for name in skipped.keys() - saved.keys():
        with safe_open(skipped[name], "pt") as stored:
            tensors[name] = stored.get_tensor(name)
    if not tensors or not saved:
        return
    save_file(tensors, folder / _CARRIED, metadata={"format": "pt"})
    shards = {name: path.name for name, path in saved.items()}
    single = folder / SAFE_WEIGHTS_NAME
    if single.exists():  # it would be read in place of the index
        shards = dict.fromkeys(tensor_names(single.replace(folder / _TRAINED)), _TRAINED)
    shards |= dict.fromkeys(tensors, _CARRIED)
    size = sum((folder / file).stat().st_size for file in set(shards.values()))
    index = {"metadata": {"total_size": size}, "weight_map": shards}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))

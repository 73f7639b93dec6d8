"""Save a model with all that it takes to use it elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from snugpack.attach.model import replaced, stock_model
from snugpack.models.adapter_files import embedding_tensors, save_head
from snugpack.models.base_folder import copy_files, other_files, write_config
from snugpack.models.base_weights import BaseWeights
from snugpack.models.multimodal import is_multimodal
from snugpack.models.shards import add_tensors
from snugpack.models.source import base_file, given_name
from snugpack.private.models import saving_on_any_rank
from snugpack.settings.model import Model

# These are copied, since building a processor needs torchvision.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def stop_at(model: Any, ends: Sequence[int]) -> None:
    """Make ``generate`` stop at these tokens too."""
    if not ends:
        return
    config = stock_model(model).generation_config
    own = [] if config.eos_token_id is None else np.atleast_1d(config.eos_token_id).tolist()
    added = [end for end in dict.fromkeys(ends) if end not in own]
    if added:
        config.eos_token_id = [*own, *added]


def save_whole(model: Any, settings: Model) -> Any:
    """Make ``save_pretrained``, which the trainer calls for checkpoints too, write what the stock one leaves out.

    An adapter gets its stop tokens or its classes, and its processor's files. A whole model gets its base's other
    files, the spelling of its configuration, and the tensors that its class does not load.
    """
    inner, is_adapter = stock_model(model), hasattr(model, "peft_config")
    files = _processor_files(model, settings) if is_adapter else other_files(settings)
    passed_over = {} if is_adapter or settings.init == "random" else BaseWeights(settings, model).passed_over()
    own_options = {"save_embedding_layers": _has_own_embeddings(model, settings)} if is_adapter else {}

    def save_pretrained(folder: str | Path, *, is_main_process: bool = True, **options: Any) -> None:
        with as_saved(inner), saving_on_any_rank(inner):
            type(model).save_pretrained(model, folder, is_main_process=is_main_process, **own_options | options)
            if is_main_process and not is_adapter:
                write_config(inner.config, settings, Path(folder))
        if not is_main_process:
            return
        write_generation_config(inner, Path(folder))
        if is_adapter and model.active_peft_config.task_type == "SEQ_CLS":
            save_head(inner.config, Path(folder))
        copy_files(files, Path(folder))
        add_tensors(Path(folder), passed_over)

    model.save_pretrained = save_pretrained
    return model


def write_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate():
        generation = deepcopy(model.generation_config)
        if generation.use_cache is False:  # as a trainer left it in the base
            generation.use_cache = True
        generation.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


@contextmanager
def as_saved(model: Any) -> Iterator[None]:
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


def _processor_files(model: Any, settings: Model) -> dict[str, Path]:
    names = _PROCESSOR_FILES if is_multimodal(model.config) else ()
    return {name: path for name in names if (path := base_file(settings, name))}

"""Private parts of transformers' models, PEFT, diffusers, datasets and openpyxl. Importing this loads none of them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import IO, Any
from unittest.mock import patch

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
"""The attribute in which a layer of transformers or diffusers keeps the function that checkpoints it."""
ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter")
"""The attributes in which a layer of PEFT keeps which of its adapters are on."""
CLASS_NAME = "_class_name"
"""The entry of a diffusers configuration that names its class."""


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str | None) -> None:
    """Switch one configuration, without validation or warnings, and leave its sub-configurations alone."""
    config._attn_implementation = {"": name}


def supports_checkpointing(kind: type) -> bool:
    """transformers and diffusers spell the flag differently."""
    return any(
        getattr(kind, name, False) for name in ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
    )


def repeated_layer_names(module: Any) -> list[str]:
    """Return the class names of a model's blocks."""
    return list(getattr(module, "_no_split_modules", None) or ())


def output_recorders(module: Any) -> Mapping[str, Any]:
    """Return which layers a model records each of its optional outputs from."""
    return getattr(module, "_can_record_outputs", None) or {}


def skipped_tensor_patterns(model: Any) -> list[str]:
    """Return patterns of the stored tensors that a model's class passes over by design."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def optional_tensor_patterns(model: Any) -> list[str]:
    """Return patterns of a model's tensors that a checkpoint need not hold."""
    return list(model._keys_to_ignore_on_load_missing or ())


def optional_file(name: str, file: str, cache_dir: str | None) -> str | None:
    """Return the path of a model's file, or ``None`` if the model has none of that name."""
    from transformers.utils import cached_file

    return cached_file(name, file, cache_dir=cache_dir, _raise_exceptions_for_missing_entries=False)


def check_lora_target(model: Any, layer_name: str) -> None:
    """Raise PEFT's ``ValueError`` for a layer that takes no LoRA."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    _check_lora_target_modules_mamba(LoraConfig(), model, layer_name)


def dataset_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def single_file_tools() -> Any:
    """Return the module behind diffusers' single-file loader, which is not among its documented ones."""
    from diffusers.loaders import single_file_utils

    return single_file_utils


def sheet_source(sheet: Any) -> IO[bytes]:
    """Open the XML of a sheet that openpyxl has loaded as read-only."""
    return sheet._get_source()


def hub_errors() -> tuple[type[Exception], ...]:
    """Return what a call to the hub raises offline or refused. Its HTTP library changes with its version."""
    from huggingface_hub.errors import HTTPError

    return OSError, HTTPError, ValueError


def saving_on_any_rank(model: Any) -> AbstractContextManager[object]:
    """``save_pretrained`` writes weights only on the first rank, even if another is told that it is a main process."""
    return patch.object(model, "should_save_on_this_rank", bool, create=True)

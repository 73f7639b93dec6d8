"""What a saved adapter's files say about it, without loading a model."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from snugpack.errors import SnugpackError
from snugpack.files import check_version, read_json
from snugpack.settings.model import ADAPTER_CONFIG

ADAPTER_WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."

_HEAD, _HEAD_FORMAT = "snugpack_head.json", 1
_SPANS_VOCABULARY = re.compile(
    r"\b(embed_tokens|embed_in|embed_out|lm_head|word_embeddings|wte)"
    r"((\.token_adapter)?(\.base_layer)?\.weight|\.lora_B\.weight|\.lora_embedding_A)$"
)


def adapter_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise SnugpackError(f"{folder / ADAPTER_CONFIG} names no base model. Set its base_model_name_or_path.")
    return config


def adapted_shapes(folder: Path) -> dict[str, list[int]]:
    """The adapter's tensors, named without PEFT's prefix. Empty if the folder holds none."""
    if not (folder / ADAPTER_WEIGHTS).exists():
        return {}
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        names = stored.keys()
        return {name.removeprefix(PREFIX): stored.get_slice(name).get_shape() for name in names}


def adapter_task(folder: Path) -> str:
    """PEFT's name for the task, or MASKED_LM, for which it has none."""
    config = adapter_config(folder)
    made_for = (config.get("auto_mapping") or {}).get("base_model_class", "")
    endings = {"ForSequenceClassification": "SEQ_CLS", "ForMaskedLM": "MASKED_LM"}
    return config.get("task_type") or next(
        (task for end, task in endings.items() if made_for.endswith(end)), "CAUSAL_LM"
    )


def trained_tokens(folder: Path) -> list[int]:
    """The ids whose embedding rows the adapter replaces."""
    rows = adapter_config(folder).get("trainable_token_indices") or []
    return sorted({token for tokens in rows.values() for token in tokens} if isinstance(rows, dict) else rows)


def embedding_tensors(folder: Path) -> dict[str, int]:
    """The adapter's tensors that span the vocabulary, and its size in each: whole embeddings, or a LoRA on them."""
    return {
        name: shape[1] if name.endswith("lora_embedding_A") else shape[0]
        for name, shape in adapted_shapes(folder).items()
        if _SPANS_VOCABULARY.search(name)
    }


def save_head(config: Any, folder: Path) -> None:
    """PEFT keeps a classifier's weights but not its classes, and a config.json would pass for a whole model."""
    classes = [config.id2label[index] for index in range(config.num_labels)]
    head = {"format": _HEAD_FORMAT, "classes": classes, "problem_type": config.problem_type}
    (folder / _HEAD).write_text(json.dumps(head, indent=2))


def head_fields(folder: Path) -> dict[str, Any]:
    """The fields of the model's configuration that a classifier's adapter needs. Empty for any other."""
    if adapter_task(folder) != "SEQ_CLS":
        return {}
    if (folder / _HEAD).exists():
        head = read_json(folder / _HEAD)
        check_version(head["format"], _HEAD_FORMAT, folder / _HEAD)
    else:  # another program's adapter, or one whose run named the classes only in its results
        head = read_json(folder / "results.json") if (folder / "results.json").exists() else {}
    rows = [shape[0] for name, shape in adapted_shapes(folder).items() if len(shape) == 2 and "lora_" not in name]
    classes = head.get("classes") or [f"LABEL_{index}" for index in range(min(rows, default=0))]
    if not classes:
        return {}
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "problem_type": head.get("problem_type"),
        "architectures": ["PeftModelForSequenceClassification"],
    }

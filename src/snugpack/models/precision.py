"""The number formats that a model is held and computed in."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.settings.model import Model

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def best_precision(device: torch.device) -> str:
    """``bf16``, ``fp16`` or ``no``, as Accelerate names mixed precision."""
    if device.type != "cuda":
        return "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    return _DTYPES.get(args.mixed_precision, torch.float32)


def inference_dtype(device: torch.device) -> torch.dtype:
    return _DTYPES.get(best_precision(device), torch.float32)


def widen_trained_weights(model: nn.Module) -> bool:
    """PEFT copies a layer that trains whole in its frozen base's format. Returns whether there was any in 16 bits."""
    narrow = [weight for weight in model.parameters() if weight.requires_grad and weight.element_size() == 2]
    for weight in narrow:
        weight.data = weight.data.float()
    return bool(narrow)


def quantisation(settings: Model, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    if not settings.quantize:
        return {}
    if find_spec("bitsandbytes") is None:
        raise SnugpackError("model.quantize=4bit needs bitsandbytes. Install snugpack's qlora extra.")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": (device.index or 0) if device.type == "cuda" else "cpu"}}

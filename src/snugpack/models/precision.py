"""The number formats that a model is held and computed in."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.settings.model import Model


def best_precision() -> dict[str, bool]:
    """The ``TrainingArguments`` for mixed precision on this machine's card, if it has one."""
    if not torch.cuda.is_available():
        return {}
    return {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}


def compute_dtype(args: TrainingArguments | None) -> torch.dtype:
    flags = best_precision() if args is None else {"bf16": args.bf16, "fp16": args.fp16}
    return torch.bfloat16 if flags.get("bf16") else torch.float16 if flags.get("fp16") else torch.float32


def widen_trained_weights(model: nn.Module) -> bool:
    """PEFT copies a layer that trains whole in its frozen base's format. Returns whether there was any in 16 bits."""
    narrow = [weight for weight in model.parameters() if weight.requires_grad and weight.element_size() == 2]
    for weight in narrow:
        weight.data = weight.data.float()
    return bool(narrow)


def quantisation(settings: Model, dtype: torch.dtype) -> dict[str, Any]:
    if not settings.quantize:
        return {}
    if find_spec("bitsandbytes") is None:
        raise SnugpackError("model.quantize=4bit needs bitsandbytes. Install snugpack's qlora extra.")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    device = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"
    return {"quantization_config": config, "device_map": {"": device}}

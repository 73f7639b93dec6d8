"""The number formats that a model is held and computed in."""

from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers import BitsAndBytesConfig, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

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


def quantisation(
    settings: Model, dtype: torch.dtype, device: torch.device, args: TrainingArguments | None = None
) -> dict[str, Any]:
    """Return the options that load a model in 4 bits.

    FSDP and ZeRO 3 place weights themselves, and shard only floating-point ones. So there the packed bits are held in
    tensors of the other weights' dtype.
    """
    if not settings.quantize:
        return {}
    if find_spec("bitsandbytes") is None:
        raise SnugpackError("model.quantize=4bit needs bitsandbytes. Install snugpack's qlora extra.")
    is_sharded = args is not None and _shards_weights(args)
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if is_sharded else torch.uint8,
    )
    place = (device.index or 0) if device.type == "cuda" else "cpu"
    return {"quantization_config": config} | ({} if is_sharded else {"device_map": {"": place}})


def _shards_weights(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP") or is_deepspeed_zero3_enabled()

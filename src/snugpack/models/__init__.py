"""Load the model and tokenizer that a recipe names."""

from snugpack.models.config import has_tokenizer, length_limit, load_config, load_tokenizer
from snugpack.models.loading import load_base, load_for_inference, load_for_training, merged_model
from snugpack.models.lora import add_lora
from snugpack.models.precision import best_precision, compute_dtype
from snugpack.models.processor import picture_processor
from snugpack.models.resuming import convert_on_load

__all__ = [
    "add_lora",
    "best_precision",
    "compute_dtype",
    "convert_on_load",
    "has_tokenizer",
    "length_limit",
    "load_base",
    "load_config",
    "load_for_inference",
    "load_for_training",
    "load_tokenizer",
    "merged_model",
    "picture_processor",
]

"""Load the model and tokenizer that a recipe names."""

from snugpack.models.config import has_tokenizer, length_limit, load_config, load_tokenizer, load_vocabulary
from snugpack.models.loading import load_base, load_for_inference
from snugpack.models.lora import add_lora
from snugpack.models.merging import save_merged
from snugpack.models.precision import best_precision, compute_dtype
from snugpack.models.processor import picture_processor
from snugpack.models.training import load_for_training, load_trainable

__all__ = [
    "add_lora",
    "best_precision",
    "compute_dtype",
    "has_tokenizer",
    "length_limit",
    "load_base",
    "load_config",
    "load_for_inference",
    "load_for_training",
    "load_tokenizer",
    "load_trainable",
    "load_vocabulary",
    "picture_processor",
    "save_merged",
]

"""Tiny stock encoders, and a tokenizer that needs no download."""

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # padding is 1, as RoBERTa has it
WORDS = [*SPECIAL, "good", "bad", "fine", "film", *(f"w{n}" for n in range(40))]
_SIZES = {"vocab_size": len(WORDS), "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}
_BERT = {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_MODERN = {"intermediate_size": 48, "local_attention": 8, "bos_token_id": 0, "cls_token_id": 0}
_MODERN |= {"eos_token_id": 2, "sep_token_id": 2}
ENCODERS = {
    "bert": ("bert", _BERT),
    "distilbert": (
        "distilbert",
        {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "roberta": ("roberta", _BERT),
    "modernbert": ("modernbert", _MODERN),
    "modernbert-mean": ("modernbert", {**_MODERN, "classifier_pooling": "mean", "sparse_prediction": True}),
}
UNPACKABLE = {
    "mpnet": ("mpnet", _BERT),  # its attention is its own
    "albert": ("albert", {**_BERT, "classifier_dropout_prob": 0.0}),  # its pooling is inside the base model
}


def tiny_encoder(name, auto, spread=0.15, **changes):
    """Weights are far larger than at initialisation, so that a wrong mask or position shows."""
    kind, fields = {**ENCODERS, **UNPACKABLE}[name]
    config = AutoConfig.for_model(
        kind, **{**_SIZES, "max_position_embeddings": 64, "pad_token_id": 1, **fields, **changes}
    )
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model


def tiny_tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), SPECIAL, strict=True))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **names)


def sentence_pairs(count, seed=0):
    """Rows of mixed lengths in two segments. Some hold the padding token, as a random replacement can."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in rng.integers(3, 30, count):
        first = rng.integers(1, length)
        tokens = [0, *rng.integers(1, len(WORDS), length - 1).tolist()]
        rows.append({"input_ids": tokens, "token_type_ids": [0] * first + [1] * (length - first)})
    return rows


def alone(model, row, **labels):
    """The stock model's output for one sample."""
    names = ["input_ids"] + ["token_type_ids"] * (hasattr(model.config, "type_vocab_size") and "token_type_ids" in row)
    return model(**{name: torch.tensor([row[name]]) for name in names}, **labels)

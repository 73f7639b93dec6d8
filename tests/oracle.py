"""Tiny stock models, and the reference that packing must equal: the stock model on one sample at a time."""

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
_BERT = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

PACKED = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 7},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _MIXED,
    "phi3": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mixtral": _LOCAL_EXPERTS,
    "qwen3_moe": {**_EXPERTS, "head_dim": 8},
    "gpt_oss": {**_MIXED, **_LOCAL_EXPERTS},
    "qwen2_moe": {**_MIXED, **_EXPERTS, "use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "phimoe": {**_LOCAL_EXPERTS, "sliding_window": 7, "router_jitter_noise": 0.0},
    "llama4_text": {
        **_LOCAL_EXPERTS,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 7,
        "no_rope_layers": [1, 0],
        "attn_temperature_tuning": False,
    },
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi": {},
    "falcon": {},
    "stablelm": {},
    "bert": _BERT,
    "roberta": {**_BERT, "pad_token_id": 1},
    "qwen3_next": {
        **_EXPERTS,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        **_LOCAL_EXPERTS,
        **_MAMBA,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 16,
    },
}
ROWS = {
    "mamba": {"state_size": 4},
    "bloom": {},
    "bart": _SEQ2SEQ,
    "pegasus": _SEQ2SEQ,
}


def tiny_model(name="llama", *, seed=0, spread=0.15, attention="eager", **changes):
    """Weights are far larger than at initialisation, so that a wrong mask or position shows."""
    config = AutoConfig.for_model(name, **{**_SIZES, **{**PACKED, **ROWS}.get(name, {}), **changes})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model


def awkward_rows(seed=0):
    """Shared prefixes, a duplicate, a prefix of another sample, equal tokens under other labels, nothing to learn."""
    rng = np.random.default_rng(seed)

    def draw(size):
        return rng.integers(3, VOCABULARY, size).tolist()

    def row(tokens, prompt):
        return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}

    stem = draw(13)
    first = stem + draw(20)
    return [
        row(first, 13),
        row(draw(9), 0),
        row(stem + draw(5), 13),
        row(first, 13),
        row(first[:21], 4),
        {"input_ids": first, "labels": [-100] * 25 + draw(8)},
        row(draw(6), 6),
        row(first[:17] + draw(22), 20),
        row(draw(1), 0),
        {"input_ids": stem[:3] + draw(11)},
    ]


def random_rows(count, seed=0):
    """Rows of mixed lengths over a few shared prompts."""
    rng = np.random.default_rng(seed)
    stems = [rng.integers(3, VOCABULARY, size).tolist() for size in (4, 9, 14)]
    rows = []
    for _ in range(count):
        stem, tail = stems[rng.integers(3)], rng.integers(3, VOCABULARY, rng.integers(2, 16)).tolist()
        rows.append({"input_ids": stem + tail, "labels": [-100] * len(stem) + tail})
    return rows


def random_tree(rng, count):
    """Rows that each branch off an earlier one, repeat it or end within it, with labels on all, some or none."""
    rows = [rng.integers(3, VOCABULARY, rng.integers(8, 30)).tolist()]
    while len(rows) < count:
        parent = rows[-1] if rng.random() < 0.5 else rows[rng.integers(len(rows))]
        start = parent[: len(parent) - rng.integers(rng.choice([6, len(parent) + 1]))]
        rows.append(start + rng.integers(3, VOCABULARY, rng.integers(0 if len(start) > 1 else 2, 20)).tolist())
    shown = [rng.random(len(row)) < rng.choice([0, 0.1, 0.5, 1], p=[0.05, 0.25, 0.4, 0.3]) for row in rows]
    return [{"input_ids": r, "labels": np.where(own, r, -100).tolist()} for r, own in zip(rows, shown, strict=True)]


def episodes(count=8, prompt=60, seed=0):
    """Short answers after one long prompt."""
    rng = np.random.default_rng(seed)
    stem, tails = rng.integers(3, VOCABULARY, prompt).tolist(), rng.integers(3, VOCABULARY, (count, 8)).tolist()
    return [{"input_ids": stem + tail, "labels": [-100] * prompt + tail} for tail in tails]


def stock_logprobs(model, row):
    tokens = torch.tensor(row["input_ids"], device=model.device)
    labels = torch.tensor(row.get("labels", row["input_ids"]), device=model.device)[1:]
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float()
    return -functional.cross_entropy(logits, labels, reduction="none")[labels != -100]


def stock_loss(model, rows, weighting="token"):
    values = [stock_logprobs(model, row) for row in rows]
    if weighting == "token":
        return -torch.cat(values).mean()
    return -torch.stack([value.mean() for value in values if len(value)]).mean()


def take_gradient(model):
    """All gradients as one vector; the model's are cleared."""
    parts = [p.grad if p.grad is not None else torch.zeros_like(p) for p in model.parameters() if p.requires_grad]
    vector = torch.cat([part.flatten().float() for part in parts])
    model.zero_grad()
    return vector


def stock_step(model, rows, weighting="token"):
    loss = stock_loss(model, rows, weighting)
    loss.backward()
    return loss.item(), take_gradient(model)


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()

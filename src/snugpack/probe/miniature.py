"""A model's architecture at a size that builds in a moment, with random weights."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from snugpack.errors import SnugpackError

VOCABULARY = 256
_LAYERS, _MOST_PARAMETERS = 4, 40_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base",
    64: """hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_dim embedding_size word_embed_proj_dim
        lru_width attention_hidden_size output_proj_dims input_embedding_size output_embedding_size
        out_hidden_size text_hidden_size projection_dim""",
    48: """intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size block_ff_dim feed_forward_size""",
    16: """head_dim d_head dim_head d_kv kv_channels global_head_dim v_head_dim qk_head_dim index_head_dim q_lora_rank
        kv_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input
        mamba_chunk_size chunk_size laurel_rank""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state num_heads_mamba
        mamba_n_heads mamba_num_heads""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts zero_expert_num linear_num_value_heads linear_num_key_heads index_n_heads""",
    2: "n_shared_experts num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_EXPERTS = ("num_experts_per_tok", "n_routed_experts", "num_experts", "n_shared_experts")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers", "depth")


def miniature(config: str | PreTrainedConfig) -> PreTrainedModel:
    """``config`` may be a ``model_type``. Every kind of layer is kept. Not every architecture can be shrunk so."""
    if isinstance(config, str):
        config = AutoConfig.for_model(config)
    small = _shrunk(config)
    auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto.from_config(small).num_parameters()
    if size > _MOST_PARAMETERS:
        raise SnugpackError(f"{config.model_type} still has {size:,} parameters when shrunk.")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return auto.from_config(small, dtype=torch.float32)


def _shrunk(config: PreTrainedConfig) -> PreTrainedConfig:
    fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
    heads, rotary_only = (
        fields.get("num_attention_heads"),
        (fields.get("head_dim") or 0) == fields.get("qk_rope_head_dim"),
    )
    for name, value in list(fields.items()):
        part = vars(config).get(name)
        if isinstance(part, PreTrainedConfig):
            fields[name] = _shrunk(part)
        elif type(value) is int and name in _SMALL and value > 0:
            fields[name] = min(value, _SMALL[name])
        elif type(value) is int and name.endswith(("key_value_heads", "kv_heads")):
            fields[name] = 4 if value == heads else min(value, 2)
        elif type(value) is int and name.endswith(("_heads", "_head_dim")):
            fields[name] = min(value, 4 if name.endswith("_heads") else 16)
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            fields[name] = VOCABULARY - 1 - value % 32
        elif type(value) is float and ("drop" in name or "jitter" in name):
            fields[name] = 0.0
        elif value is None and name == "num_key_value_heads":
            fields[name] = 4
        elif value is None and name in _EXPERTS and "moe_intermediate_size" in fields:
            fields[name] = _SMALL[name]
    _keep_some_layers(fields)
    rope = fields.get("rope_parameters") or {}
    if "mrope_section" in {*rope, *(getattr(config, "ignore_keys_at_rope_validation", None) or ())}:
        half = int(16 * rope.get("partial_rotary_factor", 1)) // 2
        fields["rope_parameters"] = {**rope, "mrope_section": [half // 3, half // 3, half - 2 * (half // 3)]}
    if "head_dim" in fields and fields["head_dim"] is None:
        fields["head_dim"] = 16
    if rotary_only:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    for name in "mamba_d_head", "mamba_head_dim":
        if type(fields.get(name)) is int:
            fields[name] = 8 * fields.get("mamba_expand", 2)
    if type(fields.get("mamba_d_ssm")) is int:
        fields["mamba_d_ssm"] = 8 * fields["mamba_d_head"]
    if {"expand", "num_heads", "head_dim"} <= fields.keys():
        fields["head_dim"] = fields["hidden_size"] * fields["expand"] // fields["num_heads"]
    return type(config).from_dict(fields)


def _keep_some_layers(fields: dict[str, Any]) -> None:
    """Lists with an entry for each layer keep the first layers, the last, and the first of each other kind."""
    depths = [name for name in _DEPTHS if type(fields.get(name)) is int]
    depth = max((fields[name] for name in depths), default=0)
    if depth <= _LAYERS:
        return
    lists = [name for name, value in fields.items() if isinstance(value, list) and len(value) == depth]
    firsts = {fields[name].index(kind) for name in lists if "type" in name for kind in fields[name]}
    kept = sorted({*range(_LAYERS - 1), depth - 1, *firsts})
    if fields.get("num_kv_shared_layers"):  # the last layer needs an earlier one of its kind
        kept, fields["num_kv_shared_layers"] = sorted({*kept, depth - 2}), 1
    for name in lists:
        fields[name] = [fields[name][layer] for layer in kept]
    for name in depths:
        fields[name] = len(kept)
    own = fields.get("per_layer_config")
    if isinstance(own, dict):
        fields["per_layer_config"] = {
            kept.index(int(layer)): {name: min(value, _SMALL.get(name, 2)) for name, value in changes.items()}
            for layer, changes in own.items()
            if int(layer) in kept
        }

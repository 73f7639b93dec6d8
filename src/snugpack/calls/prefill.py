"""The first call of a generation, in which several answers to one prompt are that many equal rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from snugpack.attach.dropout import has_dropout
from snugpack.devices import to_device
from snugpack.private.torch import module_hooks

_BY_ROW = ("input_ids", "attention_mask", "position_ids")


def prefill_once(backbone: PreTrainedModel, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Make the stock call on the distinct rows, and copy its output and cache. ``None`` if that is not plainly safe."""
    given = {name: value for name, value in arguments.items() if value is not None and not isinstance(value, bool)}
    cache, rows = given.pop("cache" if "cache" in given else "past_key_values", None), given.get("input_ids")
    if type(cache) is not DynamicCache or rows is None or len(rows) < 2 or cache.get_seq_length():
        return None
    config, embeddings = backbone.config, backbone.get_input_embeddings()
    plain = (
        all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        and all(name in _BY_ROW and isinstance(x, Tensor) and x.shape == rows.shape for name, x in given.items())
        and not any(
            value for name, value in {**vars(config), **arguments}.items() if name.lstrip("_").startswith("output_")
        )
        and arguments.get("return_dict", True)
        and config.get_text_config() is config  # multimodal models keep state for each row outside the cache
        and not (torch.is_grad_enabled() or has_dropout(backbone) or hasattr(embeddings, "neftune_noise_alpha"))
        and not any(module_hooks(module, "forward_pre") for module in backbone.modules() if hasattr(module, "lora_A"))
    )
    if not plain:
        return None
    table = torch.cat([values.long() for values in given.values()], 1).cpu().numpy()
    _, firsts, copies = np.unique(table, axis=0, return_index=True, return_inverse=True)
    if len(firsts) == len(rows):
        return None
    chosen, spread = to_device(firsts, rows.device), to_device(copies.ravel(), rows.device)
    output = forward(**{**arguments, **{name: values[chosen] for name, values in given.items()}})
    cache.reorder_cache(spread)
    output["last_hidden_state"] = output["last_hidden_state"][spread.to(output["last_hidden_state"].device)]
    return output

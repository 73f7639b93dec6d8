"""Attach attention over runs to a stock transformers model, and take it off again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from snugpack.attach.model import configurations, setting
from snugpack.attention.rule import CausalAttention, Rule, Scoring, Unpackable, read_rule
from snugpack.attention.runs import Runs
from snugpack.private.models import attention_implementation, set_attention_implementation

NAME = "snugpack"

# Arguments that reach attention and have no bearing on it once the mask's rule is known.
_HARMLESS = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep", "layer_idx", "token_type_ids"}
_HARMLESS |= {"num_items_in_batch", "shared_kv_states", "labels", "mm_token_type_ids"}
_RUNS: ContextVar[Runs] = ContextVar("snugpack_runs")


class RunsAttachment:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs

    @contextmanager
    def __call__(self, model: nn.Module) -> Iterator[None]:
        configs = configurations(model)
        before = [attention_implementation(config) for config in configs]
        try:
            for config in configs:
                set_attention_implementation(config, NAME)
            with setting(_RUNS, self.runs):
                yield
        finally:
            for config, implementation in zip(configs, before, strict=True):
                set_attention_implementation(config, implementation)


class _Mask:
    """What travels to each attention layer in the mask's place. It is no dataclass, because FSDP copies those."""

    def __init__(self, runs: Runs, mask_function: Callable[..., Tensor], size: int | None) -> None:
        self.runs, self._function, self._size = runs, mask_function, size

    @cached_property
    def rule(self) -> Rule:
        """Read when a layer first needs it, since a model may make masks that none of its layers use."""
        return read_rule(self._function, self._size, self.runs.longest)

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 slices its masks, which in training keeps all of them."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise Unpackable("it slices its attention mask")
        return self


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise Unpackable("it builds its own attention mask")
    runs, rule = attention_mask.runs, attention_mask.rule
    if rule.causal != runs.causal:
        raise CausalAttention("its attention is causal") if rule.causal else Unpackable("its attention is not causal")
    if sliding_window and sliding_window < runs.longest and rule.window is None and rule.chunk is None:
        raise Unpackable("a layer has a sliding window that its mask lacks")
    for name, given in others.items():
        if (
            name not in _HARMLESS
            and not name.startswith("output_")
            and given is not None
            and not isinstance(given, bool)
        ):
            raise Unpackable(f"its attention takes {name}")
    if {(x.shape[0], x.shape[2]) for x in (query, key, value)} != {(1, runs.width)}:
        raise Unpackable("its attention has keys that are not the sample's tokens")
    runs.layers.add(module)
    scoring = Scoring(rule, query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return runs.attend(q, k, v, s_aux, scoring, module)[None], None


@torch.compiler.disable
def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(_RUNS.get(), mask_function, local_size)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)

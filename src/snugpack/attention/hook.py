"""Attach attention over runs to a stock transformers model, and take it off again."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from snugpack.attention.rule import Rule, Scoring, Unpackable, read_rule
from snugpack.attention.runs import Runs

NAME = "snugpack"
RUNS = "snugpack_runs"
"""The forward argument that carries a pass's runs."""

# Arguments that reach attention and have no bearing on it once the mask's rule is known.
_HARMLESS = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep", "layer_idx", "token_type_ids"}


def configs_of(modules: Iterable[nn.Module]) -> list[PreTrainedConfig]:
    found = (vars(module).get("config") for module in modules)
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


@contextmanager
def attached(configs: list[PreTrainedConfig]) -> Iterator[None]:
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation = {"": NAME}  # this form leaves sub-configurations alone
        yield
    finally:
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation = {"": implementation}


def attach_for_recomputation(runs: Runs) -> None:
    """Keep layers packed when gradient checkpointing calls them again, after the forward has returned.

    The hooks act only on calls that carry these runs, and go when the last graph that could make such a call does.
    """
    own = weakref.ref(runs)
    stack = ExitStack()

    def enter(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if RUNS in kwargs and kwargs[RUNS] is own():
            stack.enter_context(attached(configs_of([layer])))

    for layer in runs.layers:
        before = layer.register_forward_pre_hook(enter, with_kwargs=True)
        after = layer.register_forward_hook(lambda *_: stack.close(), always_call=True)
        weakref.finalize(runs, before.remove)
        weakref.finalize(runs, after.remove)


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
    runs, rule = others.pop(RUNS, None), attention_mask
    if runs is None:
        raise Unpackable("it does not hand extra arguments down to its attention layers")
    if not isinstance(rule, Rule):
        raise Unpackable("it builds its own attention mask")
    if rule.causal != runs.causal:
        raise Unpackable(f"its attention is {'' if rule.causal else 'not '}causal")
    if sliding_window and rule.window is None and rule.chunk is None:
        raise Unpackable("a layer has a sliding window that its mask lacks")
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and not isinstance(given, bool):
            raise Unpackable(f"its attention takes {name}")
    if {(x.shape[0], x.shape[2]) for x in (query, key, value)} != {(1, len(runs.forest.tokens))}:
        raise Unpackable("its attention has keys that are not the sample's tokens")
    runs.layers.add(module)
    scoring = Scoring(rule, query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return runs.attend(q, k, v, s_aux, scoring)[None], None


@torch.compiler.disable
def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Rule:
    return read_rule(mask_function, local_size)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)

"""Find out what a model does after its head, so that its loss can be computed in chunks without it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.head import Head
from snugpack.attach.hooks import has_output_hooks
from snugpack.attach.logits import LogitTransform, pick
from snugpack.attach.model import called_model, device_of, replaced, stock_model
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import Unpackable
from snugpack.errors import SnugpackError
from snugpack.layouts.padded import PaddedLayout
from snugpack.probe.comparison import probe_paths, unpackable_on_error

_SMALL, _HUGE = 2.0**-12, 2.0**40


def find_head(model: nn.Module, causal: bool) -> Head:
    stock, layout, device = stock_model(model), PaddedLayout(causal=causal), device_of(model)
    module = stock.get_output_embeddings()
    if module is None:
        raise SnugpackError(f"{type(stock).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    inputs = layout.token_inputs(layout.build(probe_paths(model)[:1], False), device)
    tokens, widths = inputs["input_ids"], []
    with inspecting(model, device):
        with module.register_forward_hook(lambda module, args, result: widths.append(result.shape[-1])):
            logits = model(**inputs)["logits"][0].float()
        vocabulary = logits.shape[-1]
        # The user's hooks must see logits and their gradient, which a chunked head never holds.
        is_watched = any(map(has_output_hooks, (module, stock, called_model(model))))
        chunked = widths == [vocabulary] and not is_watched
        head = Head(transform=_fit_transform(model, module, inputs) if chunked else None, vocabulary=vocabulary)
        if not causal:
            return head
        try:
            with unpackable_on_error(), replaced(stock, "training", True):  # some terms are added only then
                output = model(**inputs, labels=tokens)
        except Unpackable:  # it computes no loss from text alone, so there is none to differ from
            return head
        head = replace(head, takes_count=_takes_count(model, inputs, output))
    return _with_own_loss(head, output, logits, tokens[0], stock.config.get_text_config())


def _takes_count(model: nn.Module, inputs: dict[str, Any], output: Any) -> bool:
    """Whether the model divides its summed loss by the count that a trainer gives it, in place of taking the mean."""
    count = torch.tensor(1000, device=inputs["input_ids"].device)
    try:
        with unpackable_on_error():
            return bool(
                model(**inputs, labels=inputs["input_ids"], num_items_in_batch=count)["loss"] < output["loss"] / 2
            )
    except Unpackable:
        return False


def _with_own_loss(head: Head, output: Any, logits: Tensor, tokens: Tensor, config: Any) -> Head:
    """Compare the model's own loss with cross-entropy."""
    own, balance = output.get("loss"), output.get("aux_loss")
    if not isinstance(own, Tensor):
        return head

    def equals(loss: float) -> bool:
        return math.isclose(loss, own, rel_tol=2e-6 if own.element_size() >= 4 else 2e-2)

    loss = float(-pick(logits[:-1], tokens[1:]).mean())
    if isinstance(balance, Tensor):
        weights = [value for name, value in vars(config).items() if "aux_loss" in name and type(value) is float]
        for weight in weights:
            if equals(loss + weight * float(balance)):
                return replace(head, balancing=weight)
    if equals(loss):
        return head
    return replace(head, own_loss="unshifted" if equals(float(-pick(logits, tokens).mean())) else "other")


def _fit_transform(model: nn.Module, head: nn.Module, inputs: dict[str, Tensor]) -> LogitTransform | None:
    """Have the head return known numbers, and see what becomes of them."""
    known = torch.tensor([_SMALL, _HUGE, *np.linspace(-90, 90, 12)], dtype=torch.float32)[None, :, None]
    try:
        with replaced(head, "forward", lambda hidden: known.to(hidden.device, copy=True)):
            seen = model(**inputs)["logits"].float().cpu()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError):  # it needs the logits' true shape
        return None
    if seen.shape != known.shape:
        return None
    small, huge = seen[0, :2, 0].tolist()
    scale = small / _SMALL
    transform = LogitTransform(
        1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, huge if huge < _HUGE * scale / 2 else None
    )
    return transform if torch.allclose(transform(known), seen, rtol=1e-5, atol=0) else None

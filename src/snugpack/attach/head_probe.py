"""Find out what a model does after its head, so that its loss can be computed in chunks without it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.comparison import probe_paths, unpackable_on_error
from snugpack.attach.head import Head
from snugpack.attach.layout import PaddedLayout
from snugpack.attach.logits import LogitTransform, pick
from snugpack.attach.model import device_of, output_hooks, replaced, stock_model
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import Unpackable
from snugpack.errors import SnugpackError

_SMALL, _HUGE = 2.0**-12, 2.0**40


def probe_head(model: nn.Module, causal: bool) -> Head:
    stock, layout, device = stock_model(model), PaddedLayout(causal=causal), device_of(model)
    if (module := stock.get_output_embeddings()) is None:
        raise SnugpackError(f"{type(stock).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    inputs = layout.inputs(layout.build(probe_paths(model)[:1], False), device)
    tokens, widths = inputs["input_ids"], []
    with inspecting(model, device):
        with module.register_forward_hook(lambda module, args, result: widths.append(result.shape[-1])):
            logits = model(**inputs)["logits"][0].float()
        vocabulary = logits.shape[-1]
        # The user's hooks must see logits and their gradient, which a chunked head never holds.
        chunked = widths == [vocabulary] and not output_hooks(module)
        head = Head(transform=_fit_transform(model, module, inputs) if chunked else None, vocabulary=vocabulary)
        if not causal:
            return head
        try:
            with unpackable_on_error(), replaced(stock, "training", True):  # some terms are added only then
                output = model(**inputs, labels=tokens)
        except Unpackable:  # it computes no loss from text alone, so there is none to differ from
            return head
    return _with_own_loss(head, output, logits, tokens[0], stock.config.get_text_config())


def _with_own_loss(head: Head, output: Any, logits: Tensor, tokens: Tensor, config: Any) -> Head:
    """Compare the model's own loss with cross-entropy."""
    if not isinstance(own := output.get("loss"), Tensor):
        return head

    def equals(loss: float) -> bool:
        return math.isclose(loss, own, rel_tol=2e-6 if own.element_size() >= 4 else 2e-2)

    loss = float(-pick(logits[:-1], tokens[1:]).mean())
    if isinstance(balance := output.get("aux_loss"), Tensor):
        weights = [value for name, value in vars(config).items() if "aux_loss" in name and type(value) is float]
        for weight in (weight for weight in weights if equals(loss + weight * float(balance))):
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

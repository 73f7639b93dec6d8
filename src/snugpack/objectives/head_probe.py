"""Find out what a model does after its head, so that logits can be computed in chunks without it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.call import Fit, device_of, replaced_forward, stock_model
from snugpack.attention.probe import probe_paths
from snugpack.errors import say_once
from snugpack.objectives.logprob import Squash, pick
from snugpack.plan.forest import pad

_SMALL, _HUGE = 2.0**-12, 2.0**40


def probe_head(model: nn.Module, causal: bool) -> tuple[Squash | None, int]:
    """The model's squash, or ``None`` if it does something else to its logits; and the size of its vocabulary."""
    stock = stock_model(model)
    inputs = Fit(causal=causal).inputs(pad(probe_paths(model)[:1]), device_of(model))
    tokens = inputs["input_ids"]
    widths = []
    head = stock.get_output_embeddings()
    with head.register_forward_hook(lambda module, args, result: widths.append(result.shape[-1])):
        output = model(**inputs, labels=tokens)
    logits = output["logits"][0].float()
    if causal and output.get("aux_loss") is None:
        loss = -pick(logits[:-1], tokens[0, 1:]).mean()
        if not math.isclose(loss, output["loss"], rel_tol=1e-3 if stock.dtype.itemsize >= 4 else 2e-2):
            say_once(
                f"{type(stock).__name__}'s own loss is not next-token cross-entropy, which is what snugpack trains. "
                "Give it labels that are not shifted."
            )
    vocabulary = logits.shape[-1]
    return (_fit_squash(model, head, inputs) if widths == [vocabulary] else None), vocabulary


def _fit_squash(model: nn.Module, head: nn.Module, inputs: dict[str, Tensor]) -> Squash | None:
    """Have the head return known numbers, and see what becomes of them."""
    known = torch.tensor([_SMALL, _HUGE, *np.linspace(-90, 90, 12)], dtype=torch.float32)[None, :, None]
    try:
        with replaced_forward(head, lambda hidden: known.to(hidden.device, copy=True)):
            seen = model(**inputs)["logits"].float().cpu()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError):  # it needs the logits' true shape
        return None
    if seen.shape != known.shape:
        return None
    small, huge = seen[0, :2, 0].tolist()
    scale = small / _SMALL
    squash = Squash(1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, huge if huge < _HUGE * scale / 2 else None)
    return squash if torch.allclose(squash(known), seen, rtol=1e-5, atol=0) else None

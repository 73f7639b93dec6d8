"""Run a language model on a pass, with logits only where the loss reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attention.call import (
    Fit,
    called_model,
    device_of,
    embedding_rows,
    inspecting,
    replaced_forward,
    send,
    stock_model,
)
from snugpack.attention.hook import RUNS, attach_for_recomputation
from snugpack.attention.probe import probe
from snugpack.errors import SnugpackError, say_once
from snugpack.objectives.head_probe import probe_head
from snugpack.objectives.logprob import LinearLoss, Squash, chunk_rows, chunked_logprobs, pick
from snugpack.plan.forest import Layout


@dataclass(frozen=True)
class Reader:
    """Reads one model's predictions. Its calls need ``fit.attached(model)`` around them."""

    fit: Fit
    squash: Squash | None  # None: the head cannot be run in chunks, so the model computes all its logits
    vocabulary: int

    def logprobs(self, model: nn.Module, layout: Layout) -> Tensor:
        """The log-probability of each of ``layout.reads``. Backward may come at any later time."""
        inputs = self.fit.inputs(layout, device_of(model))
        values, _ = self._call(model, inputs, layout, None)
        if RUNS in inputs and values.requires_grad:
            attach_for_recomputation(inputs[RUNS])
        return values

    def loss(self, model: nn.Module, layout: Layout, weights: np.ndarray) -> Tensor:
        """The negative log-likelihood, with one weight for each of ``layout.reads``."""
        loss, output = self._call(model, self.fit.inputs(layout, device_of(model)), layout, weights)
        if isinstance(balance := output.get("aux_loss"), Tensor):
            loss = loss + balance.to(loss.device) * router_coefficient(model) * float(weights.sum())
        return loss

    def _call(
        self, model: nn.Module, inputs: dict[str, Any], layout: Layout, weights: np.ndarray | None
    ) -> tuple[Tensor, Any]:
        reads = layout.reads
        _check_ids(layout.tokens, embedding_rows(model), "input_ids")
        _check_ids(reads.targets, self.vocabulary, "labels")

        def select(values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
            device = values.device
            shares = None if weights is None else send(weights.astype(np.float32), device)
            return values.flatten(0, -2).index_select(0, send(reads.at, device)), send(reads.targets, device), shares

        squash = self.squash
        if squash is None:
            output = model(**inputs)
            logits, targets, shares = select(output["logits"])
            return _total(pick(Squash()(logits), targets), shares), output

        head = stock_model(model).get_output_embeddings()
        forward = head.forward
        plain = type(head) is nn.Linear and "forward" not in vars(head)

        @torch.compiler.disable
        def read(hidden: Tensor) -> Tensor:
            hidden, targets, shares = select(hidden)
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
            # In float16, gradients underflow unless the loss scale is applied first, and that comes only in backward.
            if plain and shares is not None and torch.is_grad_enabled() and dtype != torch.float16:
                result = LinearLoss.apply(hidden, head.weight, head.bias, targets, shares, squash, dtype)
            else:
                rows = chunk_rows(self.vocabulary, hidden.device)
                result = _total(chunked_logprobs(lambda part: squash(forward(part)), hidden, targets, rows), shares)
            return result.view(1, -1, 1).clone()

        output = _with_head(model, read, inputs)
        return output["logits"].view(-1 if weights is None else ()), output


_READERS: WeakKeyDictionary[nn.Module, dict[object, Reader]] = WeakKeyDictionary()


def reader_for(model: nn.Module, *, causal: bool = True, packed: bool = True) -> Reader:
    """Probe the model once for each device and precision, and say so if it has to be padded."""
    stock, device = stock_model(model), device_of(model)
    _refuse_other_kinds(model)
    key = (causal, packed, embedding_rows(model), device, stock.dtype, torch.is_autocast_enabled(device.type))
    known = _READERS.setdefault(called_model(model), {})
    if key not in known:
        fit = probe(model, causal=causal) if packed else Fit(causal=causal, obstacle="packing.mode is off")
        if packed and fit.obstacle:
            say_once(
                f"{type(stock).__name__} cannot be packed: {fit.obstacle}. "
                "It trains in length-sorted padded passes instead, with the same result."
            )
        with inspecting(model):
            known[key] = Reader(fit, *probe_head(model, causal))
    return known[key]


def router_coefficient(model: nn.Module) -> float:
    """The weight of a mixture of experts' balancing loss; 0 if the model computes none."""
    config = stock_model(model).config.get_text_config()
    return getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0


def _with_head(model: nn.Module, forward: Callable[[Tensor], Tensor], inputs: dict[str, Any]) -> Any:
    """Call the model with another head, whose result becomes the logits whatever the model does to it afterwards.

    All this happens inside the wrapped forward, where DDP, FSDP and DeepSpeed expect the weights to be used.
    """
    results: list[Tensor] = []

    def restore(module: nn.Module, args: Any, output: Any) -> None:
        output["logits"] = results.pop()

    def keep(module: nn.Module, args: Any, result: Tensor) -> Tensor:
        results.append(result)
        return result.detach().clone()

    head = stock_model(model).get_output_embeddings()
    with (
        replaced_forward(head, forward),
        head.register_forward_hook(keep),
        called_model(model).register_forward_hook(restore, prepend=True),
    ):
        return model(**inputs)


def _total(logprobs: Tensor, weights: Tensor | None) -> Tensor:
    return logprobs if weights is None else -(logprobs * weights).sum()


def _check_ids(ids: np.ndarray, size: int, name: str) -> None:
    """On a GPU an id out of range ends the process with an assertion that names nothing."""
    if ids.size and (ids.min() < 0 or ids.max() >= size):
        raise SnugpackError(f"Some {name} are outside the model's vocabulary of {size:,}. Is this its tokenizer?")


def _refuse_other_kinds(model: nn.Module) -> None:
    stock = stock_model(model)
    if getattr(stock.config, "is_encoder_decoder", False):
        raise SnugpackError(f"{type(stock).__name__} is an encoder-decoder, which snugpack does not train.")
    if stock.get_output_embeddings() is None:
        raise SnugpackError(f"{type(stock).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    for adapter in getattr(called_model(model), "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise SnugpackError(f"{type(adapter).__name__} adds virtual tokens, which cannot be packed. Use LoRA.")

"""Run a language model on a pass, with logits only where the loss reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from snugpack.attach.logits import LinearLoss, LogitTransform, Observer, chunk_rows, chunked_logprobs
from snugpack.attach.model import called_model, check_ids, replaced, stock_model
from snugpack.attention.group import Share
from snugpack.devices import to_device
from snugpack.plan.batches import Predictions


class SharedInputs(dict[str, Any]):
    """The model's arguments for one process's share of a pass."""

    def __init__(self, arguments: dict[str, Any], share: Share) -> None:
        super().__init__(arguments)
        self.share = share


def for_all_predictions(values: Tensor, inputs: dict[str, Any], predictions: Predictions) -> Tensor:
    """``values`` has a row for each prediction that this process has made."""
    return inputs.share.joined(values, predictions) if isinstance(inputs, SharedInputs) else values


@dataclass(frozen=True, kw_only=True)
class Head:
    """What the probe found out about the end of a language model. ``inputs`` are a layout's, which must be attached.

    Where processes share a pass, the mean of their losses is the pass's, in value and in gradient. Each gets all the
    ``logprobs``. Its ``loss`` is that of its own predictions, which weigh so much more.
    """

    transform: LogitTransform | None  # None: the head cannot be run in chunks, so the model computes all its logits
    vocabulary: int
    own_loss: Literal["cross-entropy", "unshifted", "other"] = "cross-entropy"
    balancing: float = 0.0  # the weight of a router's balancing loss, which the model adds to its own
    takes_count: bool = False  # whether its own loss follows a trainer's num_items_in_batch

    def logprobs(self, model: nn.Module, inputs: dict[str, Any], predictions: Predictions) -> Tensor:
        """The log-probability of each supervised token, path after path."""
        values, _ = self._call(model, inputs, predictions, None, None)
        return for_all_predictions(values, inputs, predictions)[to_device(predictions.slots, values.device)]

    def loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        predictions: Predictions,
        weights: np.ndarray,
        observe: Observer | None = None,
        *,
        backward_later: bool = False,
    ) -> Tensor:
        """The negative log-likelihood, with one weight for each prediction.

        With ``backward_later``, the head's gradient is not taken at once, since it would be held until then.
        """
        loss, output = self._call(model, inputs, predictions, weights, observe, backward_later)
        if self.balancing and isinstance(balance := output.get("aux_loss"), Tensor):
            loss = loss + balance.to(loss.device) * self.balancing * float(weights.sum())
        return loss

    def _call(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        predictions: Predictions,
        weights: np.ndarray | None,
        observe: Observer | None,
        backward_later: bool = False,
    ) -> tuple[Tensor, Any]:
        check_ids(predictions.targets, self.vocabulary, "labels")
        if isinstance(inputs, SharedInputs):
            share = inputs.share
            weights = None if weights is None else weights[share.chosen(predictions)] * share.group.size
            predictions = share.predictions(predictions)

        def select(values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
            device = values.device
            chosen = values.flatten(0, -2).index_select(0, to_device(predictions.at, device))
            shares = None if weights is None else to_device(weights.astype(np.float32), device)
            return chosen, to_device(predictions.targets, device), shares

        transform = self.transform
        if transform is None:
            output = model(**inputs)
            logits, targets, shares = select(output["logits"])
            logprobs = LogitTransform()(logits).log_softmax(-1)
            if observe is not None and shares is not None:
                rows = chunk_rows(self.vocabulary, logits.device)
                for chunk in zip(*(x.split(rows) for x in (logprobs.detach(), targets, shares)), strict=True):
                    observe(*chunk)
            return _total(logprobs.gather(1, targets[:, None])[:, 0], shares), output

        head = stock_model(model).get_output_embeddings()
        forward = head.forward
        plain = type(head) is nn.Linear and "forward" not in vars(head)

        def logits_of(hidden: Tensor) -> Tensor:
            return transform(forward(hidden))

        @torch.compiler.disable
        def read(hidden: Tensor) -> Tensor:
            hidden, targets, shares = select(hidden)
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
            graph = torch.is_grad_enabled()
            # In float16, gradients underflow unless the loss scale is applied first, and that comes only in backward.
            if plain and shares is not None and not (graph and (backward_later or dtype == torch.float16)):
                tensors = [x if graph or x is None else x.detach() for x in (hidden, head.weight, head.bias)]
                result = LinearLoss.apply(*tensors, targets, shares, transform, dtype, observe)
            else:
                rows = chunk_rows(self.vocabulary, hidden.device)
                result = _total(chunked_logprobs(logits_of, hidden, targets, rows, observe, shares), shares)
            return result.view(1, -1, 1).clone()

        output = _with_head(model, read, inputs)
        return output["logits"].view(-1 if weights is None else ()), output


def head_inputs(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """The hidden states from which the model would make its logits. Its head must have a ``transform``."""
    return _with_head(model, lambda hidden: hidden, inputs)["logits"]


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
        replaced(head, "forward", forward),
        head.register_forward_hook(keep),
        called_model(model).register_forward_hook(restore, prepend=True),
    ):
        return model(**inputs)


def _total(logprobs: Tensor, weights: Tensor | None) -> Tensor:
    return logprobs if weights is None else -(logprobs * weights).sum()

"""Calls that a layout could compute, but whose result would not be the stock one. Each check raises ``Unpackable``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from snugpack.attach.hooks import package_of, user_hooks
from snugpack.attach.walk import changed_modules
from snugpack.attention.rule import Unpackable
from snugpack.layouts.call import PaddedCall
from snugpack.notices import say_once


def check_labels(call: PaddedCall, labelled: Sequence[Mapping[str, Any]], *, shifts: bool, own_loss: str) -> None:
    """``labelled`` holds the inputs of the calls that the backbone's is part of."""
    for inputs in labelled:
        if call.labels_read_padding(inputs, shift=shifts and own_loss != "unshifted"):
            raise Unpackable(
                "some labels are predicted from padding. Pad on the right, and give padding the label -100"
            )
        if own_loss == "other" and inputs.get("labels") is not None and call.has_padding:
            raise Unpackable("its loss has terms of its own, which may read padding")


def check_head(model: PreTrainedModel, call: PaddedCall, *, causal: bool) -> None:
    """Give up a call whose padding a head is known to read. The gradient's guard finds the others."""
    name = type(model).__name__
    if "QuestionAnswering" in name and call.has_padding:
        raise Unpackable("its answer is a softmax over positions, padding included")
    if call.has_padding and torch.is_grad_enabled() and not call.has_gradient:
        raise Unpackable(
            "its backbone is frozen, so nothing would show that a head in training reads padding. "
            "If none does, call the backbone under torch.no_grad()"
        )
    if not causal and not call.mask[:, 0].all():
        raise Unpackable("an encoder's head reads each row's first position, and some rows have padding there")
    if causal and "SequenceClassification" in name and call.pools_padding():
        raise Unpackable("it looks for config.pad_token_id to find a row's end, and the padding is another token")


def check_adapters(backbone: PreTrainedModel) -> None:
    if "peft" in map(package_of, user_hooks(_inner(backbone), "forward_pre")):
        raise Unpackable("PEFT treats its rows differently, as with adapter_names or an activated LoRA")


def note_hooks(backbone: PreTrainedModel) -> None:
    if set(map(package_of, user_hooks(_inner(backbone), "forward_pre", "forward"))) - {"peft"}:
        say_once(f"Your hooks inside {type(backbone).__name__} see packed tokens, not the padded batch.")


@contextmanager
def unchanged_embeddings(call: PaddedCall) -> Iterator[None]:
    """Equal ids are taken to have equal embeddings, which a hook could make untrue."""
    embeddings, before = call.backbone.get_input_embeddings(), list[Tensor]()

    def keep(module: nn.Module, args: Any, output: Tensor) -> None:
        before.append(output.detach().clone())

    def compare(module: nn.Module, args: Any, output: Tensor) -> None:
        if not torch.equal(output, before.pop()):
            raise Unpackable("a hook changes its embeddings")

    with ExitStack() as hooks:
        if user_hooks([embeddings], "forward") and not call.is_noisy:
            hooks.enter_context(embeddings.register_forward_hook(keep, prepend=True))
            hooks.enter_context(embeddings.register_forward_hook(compare))
        yield


def _inner(backbone: PreTrainedModel) -> list[nn.Module]:
    return [module for module in changed_modules(backbone) if module is not backbone]

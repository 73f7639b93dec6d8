"""A model's backbone, wrapped: each call takes the packed path, or the stock one."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from snugpack.attach.comparison import unpackable_on_error
from snugpack.attach.findings import found
from snugpack.attach.head_probe import probe_head
from snugpack.attach.hub_kernels import kernels_mode
from snugpack.attach.model import OWN_CALL, device_of, find_backbone, hook_owners
from snugpack.attach.packed.cache import with_lazy_cache
from snugpack.attach.packed.call import PaddedCall, uses_cache
from snugpack.attach.packed.prefill import prefill_once
from snugpack.attach.packed.probe import probe_picture_support, probe_support
from snugpack.attach.packed.support import Support
from snugpack.attach.packed.wrapping import wrapping
from snugpack.attach.pictures.vision import Vision
from snugpack.attach.trial import has_dropout
from snugpack.attention.rule import Unpackable
from snugpack.notices import notice_scope, say_once
from snugpack.plan.prefixes import find_prefixes
from snugpack.settings.packing import Packing


@dataclass
class Savings:
    """Tokens and calls so far, in this process. A call with a cache, as in generation, is only a cached call."""

    padded: int = 0  # what the stock model would have computed
    real: int = 0
    computed: int = 0
    calls: int = 0
    packed_calls: int = 0
    cached_calls: int = 0

    def report(self) -> str:
        cached = f" Calls with a cache, as in generation, are not counted ({self.cached_calls:,})." * bool(
            self.cached_calls
        )
        if not self.calls:
            return f"snugpack.packed saved no work, since no padded batch reached it.{cached}"
        return (
            f"snugpack.packed saved {1 - self.computed / max(1, self.padded):.0%} of the work: it computed "
            f"{self.computed:,} of {self.padded:,} tokens, and packed {self.packed_calls:,} of {self.calls:,} "
            f"calls.{cached}"
        )


class PackedBackbone:
    def __init__(self, model: PreTrainedModel, packing: Packing, savings: Savings, said: list[str]) -> None:
        self.model, self.module = model, find_backbone(model)
        self.packing, self.savings, self.said = packing, savings, said
        self.stock: Callable[..., Any] = self.module.forward
        self._signature = inspect.signature(type(self.module).forward)
        self._supports: dict[object, Support | str] = {}
        self._other_loss: bool | None = None
        self._labelled: list[Mapping[str, Any]] = []  # the inputs of the calls that the backbone's is part of

    @contextmanager
    def wrapped(self) -> Iterator[None]:
        lock, active = RLock(), True  # a packed call switches the attention of the whole model, for every thread

        @wraps(self.stock)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                self._say_compiled()
            elif active and not OWN_CALL.get():
                with lock:
                    return self._call(args, kwargs)
            return self.stock(*args, **kwargs)

        def enter(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if not torch.compiler.is_compiling():
                self._labelled.append(kwargs)
                if self._other_loss is None and kwargs.get("labels") is not None and not OWN_CALL.get():
                    with lock:
                        self._other_loss = self._has_other_loss()  # here, since it calls the whole model

        def leave(model: nn.Module, args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                del self._labelled[-1:]

        try:
            with wrapping(self.model, self.module, forward, enter, leave):
                yield
        finally:
            active = False  # for good, even if someone has wrapped ours in turn

    @contextmanager
    def expecting(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        self._labelled.append(dict(inputs))
        try:
            yield
        finally:
            self._labelled.pop()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        savings, stock = self.savings, partial(self.stock, *args, **kwargs)
        arguments = dict(zip(list(self._signature.parameters)[1:], args, strict=False)) | kwargs
        if uses_cache(arguments):
            savings.cached_calls += 1
            return prefill_once(self.module, self.stock, arguments) or stock()
        output, real, computed = None, None, None
        with notice_scope(self.said):
            try:
                support = self._probed(
                    probe_support, self.stock
                )  # first, so that sharded processes all probe in the same call
                call = PaddedCall(arguments, self.module.config, merge_pictures=self.packing.mode != "flat")
                real = call.real_tokens
                if call.pictures:
                    support = self._probed(probe_picture_support, support, call)
                output, computed = self._packed(support, call)
            except Unpackable as reason:
                say_once(f"snugpack.packed takes the stock path for {type(self.model).__name__}: {reason}.")
        given = next(
            (arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None), None
        )
        padded = 0 if given is None else given.shape[:2].numel()
        savings.calls += 1
        savings.packed_calls += output is not None
        savings.padded += padded
        savings.real += real or padded
        savings.computed += computed or padded
        if output is None:
            return stock()
        if support.layout.causal and call.would_cache(self.module):
            output = with_lazy_cache(output, self.module, stock, arguments)
        return output if call.return_dict else output.to_tuple()

    def _packed(self, support: Support, call: PaddedCall) -> tuple[Any, int | None]:
        """The output and the tokens computed; or nothing, if there is too little to gain."""
        layout = replace(support.layout, mode=self.packing.mode, device=call.device.type)
        paths, repeats = support.paths(self.module, call), call.pictures and call.pictures.repeats
        if call.pictures:
            layout = layout.beside_pictures(paths)
        layout.check_marks(call.columns)
        layout = replace(layout, every_token=not call.can_merge(self.module))
        least = support.least_saving[layout.device != "cpu"] if layout.mode == "auto" else 0
        budget, cost = self.packing.budget, find_prefixes(paths).cost() if layout.shares else sum(map(len, paths))
        if cost >= (1 - least) * call.mask.size and (budget is None or cost <= budget) and not repeats:
            return None, None
        self._check_reads(layout.causal, call)
        self._check_hooks()
        if budget is not None and torch.distributed.is_initialized():
            say_once("With several processes, snugpack.packed keeps each call whole, whatever packing.budget is.")
            budget = None
        if (repeats or cost < call.real_tokens) and has_dropout(self.module):
            say_once(
                "Dropout is on, and rows that share a prefix share its draws there. packing.mode=flat avoids that."
            )
        if call.pictures:
            call.arguments = call.pictures.encode(Vision(self.module))
        with self._unchanged_embeddings(call):
            return support.run(self.module, self.stock, call, layout, paths, budget)

    def _probed(self, probe: Callable[..., Support], *arguments: Any) -> Support:
        try:
            device, weight = device_of(self.module), next(self.module.get_input_embeddings().parameters())
        except (NotImplementedError, AttributeError, StopIteration, ValueError):
            raise Unpackable("it does not read tokens") from None
        key = (probe, device, weight.dtype, torch.is_autocast_enabled(device.type), kernels_mode(self.model))
        if key not in self._supports:
            try:
                self._supports[key] = probe(self.module, *arguments)
            except Unpackable as reason:
                self._supports[key] = str(reason)
        if isinstance(support := self._supports[key], str):
            raise Unpackable(support)
        return support

    def _check_reads(self, causal: bool, call: PaddedCall) -> None:
        """Give up a call whose padding is known to be read. The gradient's guard finds the others."""
        predicts_next = causal and self.model.get_output_embeddings() is not None
        for inputs in self._labelled:
            if call.labels_read_padding(inputs, shift=predicts_next):
                raise Unpackable(
                    "some labels are predicted from padding. Pad on the right, and give padding the label -100"
                )
            if self._other_loss and inputs.get("labels") is not None and call.has_padding:
                raise Unpackable("its loss has terms of its own, which may read padding")
        if "QuestionAnswering" in type(self.model).__name__ and call.has_padding:
            raise Unpackable("its answer is a softmax over positions, padding included")
        if call.has_padding and torch.is_grad_enabled() and not call.has_gradient(self.module):
            raise Unpackable(
                "its backbone is frozen, so nothing would show that a head in training reads padding. "
                "If none does, call the backbone under torch.no_grad()"
            )
        if not causal and not call.mask[:, 0].all():
            raise Unpackable("an encoder's head reads each row's first position, and some rows have padding there")
        if causal and "SequenceClassification" in type(self.model).__name__ and call.pools_padding():
            raise Unpackable("it looks for config.pad_token_id to find a row's end, and the padding is another token")

    def _check_hooks(self) -> None:
        inner = [module for module in self.module.modules() if module is not self.module]
        before = hook_owners(hook for module in inner for hook in module._forward_pre_hooks.values())
        after = hook_owners(hook for module in inner for hook in module._forward_hooks.values())
        if "peft" in before:
            raise Unpackable("PEFT treats its rows differently, as with adapter_names or an activated LoRA")
        if {*before, *after} - {"peft"}:
            say_once(f"Your hooks inside {type(self.module).__name__} see packed tokens, not the padded batch.")

    @contextmanager
    def _unchanged_embeddings(self, call: PaddedCall) -> Iterator[None]:
        """Equal ids are taken to have equal embeddings, which a hook could make untrue."""
        embeddings, before = self.module.get_input_embeddings(), list[Tensor]()

        def keep(module: nn.Module, args: Any, output: Tensor) -> None:
            before.append(output.detach().clone())

        def compare(module: nn.Module, args: Any, output: Tensor) -> None:
            if not torch.equal(output, before.pop()):
                raise Unpackable("a hook changes its embeddings")

        with ExitStack() as hooks:
            if hook_owners(embeddings._forward_hooks.values()) and not call.is_noisy(self.module):
                hooks.enter_context(embeddings.register_forward_hook(keep, prepend=True))
                hooks.enter_context(embeddings.register_forward_hook(compare))
            yield

    def _has_other_loss(self) -> bool:
        """Whether the model's own loss has terms that may read padding, as a z-loss over all logits does."""
        try:
            with unpackable_on_error():
                return self.model.can_generate() and found(self.model, probe_head, causal=True).own_loss == "other"
        except Unpackable:
            return False  # the gradient's guard still holds

    @torch.compiler.disable
    def _say_compiled(self) -> None:
        with notice_scope(self.said):
            say_once(f"snugpack.packed takes the stock path for {type(self.model).__name__}: torch.compile traces it.")

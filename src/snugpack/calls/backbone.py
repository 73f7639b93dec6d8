"""A model's backbone, wrapped: each call goes through the runner, or takes the stock path."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import RLock
from typing import Any

import torch
from transformers import PreTrainedModel

from snugpack.attach.model import OWN_CALL, embedding_rows, find_backbone
from snugpack.attach.walk import walking_once
from snugpack.attention.rule import Unpackable
from snugpack.calls import guards
from snugpack.calls.cache import with_lazy_cache
from snugpack.calls.prefill import prefill_once
from snugpack.calls.room import Room
from snugpack.calls.sharing import StepSharing
from snugpack.calls.trl import has_chunked_head
from snugpack.calls.wrapping import wrapping
from snugpack.layouts.call import PaddedCall, uses_cache
from snugpack.losses.call import CallOutput
from snugpack.notices import notice_scope, say_once
from snugpack.probe import Capabilities, probe
from snugpack.probe.comparison import unpackable_on_error
from snugpack.runner import Runner, TokenPlanner
from snugpack.savings import Savings
from snugpack.settings.packing import Packing


class PackedBackbone:
    def __init__(self, model: PreTrainedModel, packing: Packing, savings: Savings, said: list[str], room: Room) -> None:
        self.model, self.module = model, find_backbone(model)
        self.packing, self.savings, self.said = packing, savings, said
        self.stock: Callable[..., Any] = self.module.forward
        self._planner = TokenPlanner(CallOutput(self.stock), packing)
        self._runner = Runner(self.module, self._planner)
        self.step = StepSharing(model, self._runner, savings, room)
        self._argument_names = list(inspect.signature(type(self.module).forward).parameters)[1:]
        self._lock = RLock()  # a packed call switches the attention of the whole model, for every thread
        self._labelled: list[Mapping[str, Any]] = []  # the inputs of the calls that the backbone's is part of
        self._own_loss = "cross-entropy"  # what the model computes from labels

    def wrapped(self) -> AbstractContextManager[None]:
        return wrapping(self.model, self.module, self._forward, self._enter_model, self._leave_model)

    @contextmanager
    def expecting(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        self._labelled.append(dict(inputs))
        try:
            yield
        finally:
            self._labelled.pop()

    def _enter_model(self, model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        self._labelled.append(kwargs)
        if kwargs.get("labels") is not None and not has_chunked_head(kwargs) and not OWN_CALL.get():
            with self._lock, walking_once():
                self._own_loss = self._find_own_loss()  # here, since it calls the whole model

    def _leave_model(self, model: PreTrainedModel, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            del self._labelled[-1:]

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self._say_stock_path("torch.compile traces it")
        elif not OWN_CALL.get():
            with self._lock, self.step.kept.watch.paused(), walking_once():
                arguments = dict(zip(self._argument_names, args, strict=False)) | kwargs
                return self._serve(arguments, partial(self.stock, *args, **kwargs))
        return self.stock(*args, **kwargs)

    def _serve(self, arguments: dict[str, Any], stock_call: Callable[[], Any]) -> Any:
        if uses_cache(arguments):
            self.savings.cached_calls += 1
            return prefill_once(self.module, self.stock, arguments) or self.step.run_alone(stock_call, 0)
        padded = real = _cells(arguments)
        output: Any = None
        call: PaddedCall | None = None
        with notice_scope(self.said):
            try:
                found = self._probe()
                call = PaddedCall(
                    self.module, arguments, merge_pictures=self.packing.mode != "flat", labelled=self._labelled
                )
                real = call.real_tokens
                output = self._across_calls(found, call)
                if output is None:
                    output = self._within_call(found, call)
            except Unpackable as reason:
                self._say_stock_path(str(reason))
        self.savings.calls += 1
        self.savings.padded += padded
        self.savings.real += real
        if call is None or output is None:
            self.savings.computed += padded
            is_plain = call is not None and not call.would_cache()  # a cache would be a way round the output
            return self.step.run_alone(stock_call, padded, call if is_plain else None)
        self.savings.packed_calls += 1
        if found.call_layout.causal and call.would_cache():
            output = with_lazy_cache(output, self.module, stock_call, arguments)
        return output if call.return_dict else output.to_tuple()

    def _across_calls(self, found: Capabilities, call: PaddedCall) -> Any:
        """Serve a call with what the rest of its step gives it, or return ``None``."""
        all_logits = not any(map(has_chunked_head, self._labelled))
        passes = self.step.plan(found, call, all_logits=all_logits)
        if not passes:
            return None
        self._check(call, causal=True, computed=sum(one.forest.computed for one in passes))
        return self.step.run(passes)

    def _within_call(self, found: Capabilities, call: PaddedCall) -> Any:
        """Serve a call by itself, or return ``None`` if there is too little to gain."""
        plan = self._planner.plan_call(found, call)
        if plan is None:
            return None
        self._check(call, causal=plan.passes[0].layout.causal, computed=plan.computed)
        call.encode_pictures()
        with guards.unchanged_embeddings(call):
            output = self.step.run_alone(partial(self._runner.padded_output, plan), plan.computed, call)
        self.savings.computed += plan.computed
        return output

    def _probe(self) -> Capabilities:
        """This comes before the call is looked at, so that sharded processes all probe in the same call."""
        try:
            embedding_rows(self.module)
        except (NotImplementedError, AttributeError, StopIteration, ValueError):
            raise Unpackable("it does not read tokens") from None
        guards.check_adapters(self.module)
        found = probe(self.module, forward=self.stock)
        if not found.call_layout.packs:
            raise Unpackable(found.call_layout.obstacle)
        return found

    def _check(self, call: PaddedCall, *, causal: bool, computed: int) -> None:
        """Raise ``Unpackable`` if leaving out padding would change the caller's result."""
        predicts_next = causal and self.model.get_output_embeddings() is not None
        guards.check_labels(call, self._labelled, shifts=predicts_next, own_loss=self._own_loss)
        guards.check_head(self.model, call, causal=causal)
        guards.note_hooks(self.module)
        shares = computed < call.real_tokens or (call.pictures is not None and call.pictures.repeats)
        if shares and call.has_dropout:
            say_once(
                "Dropout is on, and rows that share a prefix share its draws there, unless they are copies of each "
                "other. packing.mode=flat avoids that."
            )

    def _find_own_loss(self) -> str:
        try:
            with unpackable_on_error():
                return probe(self.model).head.own_loss if self.model.can_generate() else "cross-entropy"
        except Unpackable:
            return "cross-entropy"  # the gradient's guard still holds

    @torch.compiler.disable
    def _say_stock_path(self, reason: str) -> None:
        with notice_scope(self.said):
            say_once(f"snugpack.packed takes the stock path for {type(self.model).__name__}: {reason}.")


def _cells(arguments: Mapping[str, Any]) -> int:
    """Return the tokens that the stock call computes, padding included."""
    for name in "input_ids", "inputs_embeds":
        if arguments.get(name) is not None:
            return arguments[name].shape[:2].numel()
    return 0

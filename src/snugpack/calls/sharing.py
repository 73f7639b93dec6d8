"""One backbone's part in a step: which prefixes it keeps, for which calls, and until when."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from snugpack.attach.checkpointing import without_reentering
from snugpack.attach.walk import modules_of, weights_of
from snugpack.calls import obstacles
from snugpack.calls.choice import choose_prefixes, is_worth_keeping, price_of_pass, with_all_columns
from snugpack.calls.gradient import Computed, StepGradient
from snugpack.calls.lookahead import Lookahead
from snugpack.calls.prefixes import CallPass, SharedPrefixes
from snugpack.calls.room import Allowance, Demand, Room
from snugpack.calls.state import buffer_versions, switches
from snugpack.calls.watch import Watch
from snugpack.errors import SnugpackError
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout
from snugpack.notices import say_once
from snugpack.plan.copies import copies_apart
from snugpack.plan.sample import COPY, NOTHING, TokenPath
from snugpack.plan.shared import idle_apart
from snugpack.private.torch import active_ddp
from snugpack.probe import Capabilities
from snugpack.runner import Runner
from snugpack.runner.memory import is_out_of_memory
from snugpack.savings import Savings

_MOST_STATES = 4  # in one step, such as the policy, the policy without a graph, and the model without its adapter
_USED = {
    "grad": "something reads the gradient between the micro-batches of a step",
    "data": "the weights may change between the micro-batches of a step",
}


@dataclass
class _Step:
    lookahead: Lookahead
    shared: dict[Hashable, SharedPrefixes] = field(default_factory=dict)  # for each state of the model
    dropped: str | None = None  # why they had to go before the step's end
    obstacles: dict[bool, str | None] = field(default_factory=dict)  # for calls without a graph, and with one
    copies: Counter[bytes] = field(default_factory=Counter)


class StepSharing:
    def __init__(self, model: PreTrainedModel, runner: Runner, savings: Savings, room: Room) -> None:
        self._model, self._runner, self._savings, self._room = model, runner, savings, room
        self._backbone, self._packing = runner.model, runner.planner.packing
        self.watch = Watch(self._before_use, self._after_change)
        self._gradient = StepGradient(self._backbone, savings, self.watch)
        self._step: _Step | None = None
        self._given_up: str | None = None  # why no later step keeps anything
        self._trained: Hashable = None  # the state of the last call that had a graph

    # The step's span.

    def begin(self, lookahead: Lookahead) -> None:
        self._step = _Step(lookahead)

    def end(self) -> None:
        try:
            with self.watch.paused():
                self._drop()
        finally:
            self._step = None

    def _before_use(self, name: str) -> None:
        if name == "data" or self._gradient.went_backward:  # zero_grad may come between a forward and its backward
            self._drop(_USED[name])

    def _after_change(self) -> None:
        is_lost = any(prefix.has_gradient for prefix in self._gradient.prefixes)
        self._drop(_USED["data"], settles=False)
        if is_lost:
            raise SnugpackError(
                "The weights changed between the micro-batches of a step, so the prefix that those share cannot go "
                "backward. Give snugpack.packed the model, not the trainer, and mark no step."
            )

    def _drop(self, reason: str | None = None, *, settles: bool = True) -> None:
        """Give the weights what has collected, and keep nothing."""
        step, gradient = self._step, self._gradient
        try:
            if settles:
                gradient.settle()
        finally:
            self.watch.stop()
            for prefix in gradient.prefixes:
                prefix.is_open = False
                if gradient.went_backward and not prefix.went_backward:
                    self._savings.without_backward += prefix.forest.computed
            gradient.prefixes, gradient.went_backward = [], False
            if step is not None:
                if any(shared.passes for shared in step.shared.values()):
                    step.dropped = reason
                step.shared = {}

    # A call's passes.

    def plan(self, found: Capabilities, call: PaddedCall, *, all_logits: bool) -> list[CallPass]:
        """Return none, unless the step gives this call a kept prefix or rows that are likely to have no gradient."""
        step = self._step
        if step is None or not step.lookahead.calls or not found.call_layout.causal:
            return []
        layout = replace(found.call_layout, mode=self._packing.mode, device=call.device.type)
        uses = step.lookahead.uses
        shares = layout.shares and is_worth_keeping(uses, uses.most_used(), layout)
        obstacle = self._obstacle(call) or self._given_up
        if call.is_noisy:
            obstacle = obstacle or "NEFTune gives each row noise of its own"
        if shares and not obstacle:
            obstacle = found.call_keeping.obstacle
        if obstacle and shares:
            self._say(obstacle)
        if obstacle or not (shares or step.lookahead.has_idle_rows):
            return []
        layout, paths = layout.for_call(call)
        if not isinstance(layout, ForestLayout):
            if shares:
                self._say("its convolutions or scans read the padding before a row's tokens")
            return []
        layout.check_marks(call.columns)
        paths = [with_all_columns(path, layout, call) for path in paths]
        longest = max(call.mask.shape[1], *(int(path.columns["position_ids"].max()) + 1 for path in paths))
        rescales = found.call_keeping.obstacle_for(max(longest, step.lookahead.width))
        if rescales:
            if shares:
                self._say(rescales)
            return []
        dropout = call.has_dropout
        shared = self._shared(found, layout, paths, dropout, all_logits) if shares else SharedPrefixes([])
        return self._passes(layout, copies_apart(paths, step.copies) if dropout else paths, shared)

    def _obstacle(self, call: PaddedCall) -> str | None:
        assert self._step is not None
        known, graph = self._step.obstacles, _has_graph(call)
        if graph not in known:
            known[graph] = obstacles.of_model(self._backbone, graph=graph)
        return obstacles.of_call(call) or known[graph]

    def _shared(
        self, found: Capabilities, layout: ForestLayout, paths: list[TokenPath], dropout: bool, all_logits: bool
    ) -> SharedPrefixes:
        """Return the prefixes for the model as it is now. They are chosen when the step first has it so."""
        step, call = self._step, layout.call
        assert step is not None and call is not None
        modules, weights = modules_of(self._backbone), weights_of(self._backbone)
        inputs = repr(call.options), tuple(paths[0].columns), torch.is_inference_mode_enabled()
        trained = frozenset((id(weight), weight.requires_grad) for weight in weights)
        settings = found.state, inputs, trained, switches(modules), buffer_versions(modules)
        graph = _has_graph(call)
        if graph:
            self._trained = settings
        elif step.lookahead.trains and not dropout:
            graph = settings == self._trained  # KTO scores the same prompts without a graph before it trains on them
        if (settings, graph) not in step.shared:
            if len(step.shared) == _MOST_STATES:
                step.dropped = "the model changes from call to call"
            if step.dropped:
                self._give_up(step.dropped)
                return SharedPrefixes([])
            demand = Demand(
                cells=max(step.lookahead.cells, call.mask.size), trains=step.lookahead.trains, all_logits=all_logits
            )

            def allowance(wanted: int) -> Allowance:
                wanted = min(wanted, self._packing.budget or wanted)
                allowed = self._room.allowance(self._model, demand, wanted, found.call_keeping.token_bytes, graph=graph)
                if allowed.tokens < wanted:
                    say_once(
                        "snugpack.packed has no room for all that a step's calls share, so it keeps the most used."
                    )
                return allowed

            chosen = choose_prefixes(step.lookahead, layout, paths, allowance, graph=graph, dropout=dropout)
            step.shared[settings, graph] = SharedPrefixes(chosen)
            if chosen:
                self.watch.start(weights)
        return step.shared[settings, graph]

    def _passes(self, layout: ForestLayout, paths: list[TokenPath], shared: SharedPrefixes) -> list[CallPass]:
        assert self._step is not None
        starts = [(0, NOTHING) if COPY in path.columns else shared.find(path) for path in paths]
        known = [len(tokens) for _, tokens in starts]
        idle = [torch.is_grad_enabled() and self._step.lookahead.is_idle(path) for path in paths]
        groups = idle_apart(paths, idle, known, price_of_pass(layout))
        if len(groups) == 1 and not any(known):
            return []
        budget = self._packing.budget
        if budget is not None:
            cuts = [(group, cut) for group in groups for cut in layout.cut([paths[n] for n in group], budget)]
            groups = [[group[member] for member in cut.members] for group, cut in cuts]
        return [CallPass(layout, paths, group, shared, starts) for group in groups]

    # Running a call.

    def run(self, passes: list[CallPass]) -> Any:
        """Return the call's padded output, or ``None`` if it turns out that it has to do without the step."""
        hooked = obstacles.hooked_layers(self._backbone)
        with without_reentering(self._backbone), obstacles.changes_by_hooks(hooked) as changed:
            if not self._compute_prefixes(passes):
                self._give_up("memory ran out")
                return None
            ran = [one.compute(self._runner) for one in passes]
        self._savings.computed += sum(one.forest.computed for one in passes)
        if changed:
            self._give_up(obstacles.CHANGING_HOOK)
            return None
        results = [
            Computed(output, one.forest.computed, list(one.sees)) for one, (_, output) in zip(passes, ran, strict=True)
        ]
        self._note_reduction()
        outputs = self._gradient.as_one_node(results, graph_is_shared=bool(hooked))
        return ran[0][0].layout.padded_output([one for one, _ in ran], outputs)

    def run_alone(self, compute: Callable[[], Any], tokens: int, call: PaddedCall | None = None) -> Any:
        """Run a call that sees no kept prefix. It still skips its backward if its gradient is zero."""
        self._note_reduction()
        if self._gradient.reduces and torch.is_grad_enabled():
            self._gradient.settle()
        if self._step is None or call is None or not _has_graph(call) or self._obstacle(call):
            return compute()
        hooked = obstacles.hooked_layers(self._backbone)
        with without_reentering(self._backbone), obstacles.changes_by_hooks(hooked) as changed:
            output = compute()
        if changed:
            return output
        return self._gradient.as_one_node([Computed(output, tokens)], graph_is_shared=bool(hooked))[0]

    def _compute_prefixes(self, passes: list[CallPass]) -> bool:
        """Return whether they fitted."""
        for one in passes:
            for prefix in (prefix for prefix in one.sees if prefix.kept is None):
                try:
                    prefix.compute(self._runner, one.layout)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        return False
                    raise
                self._savings.computed += prefix.forest.computed
                if prefix.graph:
                    self._gradient.prefixes.append(prefix)
        return True

    def _note_reduction(self) -> None:
        if torch.is_grad_enabled():
            ddp = active_ddp()
            self._gradient.reduces = ddp is not None and ddp.require_backward_grad_sync

    def _give_up(self, reason: str) -> None:
        self._given_up = reason
        self._drop()
        self._say(reason)

    def _say(self, reason: str) -> None:
        name = type(self._model).__name__
        say_once(f"snugpack.packed shares {name}'s prefixes only within each call: {reason}.")


def _has_graph(call: PaddedCall) -> bool:
    return torch.is_grad_enabled() and call.has_gradient

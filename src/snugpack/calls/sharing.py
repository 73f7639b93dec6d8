"""One backbone's calls within a step: their passes under the kept prefixes, or why they have none."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from snugpack.attach.checkpointing import without_reentering
from snugpack.attach.model import device_of
from snugpack.calls import obstacles
from snugpack.calls.choice import choose_prefixes, is_worth_keeping, price_of_pass, with_all_columns
from snugpack.calls.gradient import Computed
from snugpack.calls.kept import KeptPrefixes
from snugpack.calls.lookahead import Lookahead
from snugpack.calls.prefixes import CallPass, SharedPrefixes
from snugpack.calls.room import Allowance, Demand, Room
from snugpack.calls.state import model_state
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout
from snugpack.notices import say_once
from snugpack.plan.copies import copies_apart
from snugpack.plan.sample import COPY, NOTHING, TokenPath
from snugpack.plan.shared import idle_apart
from snugpack.probe import Capabilities
from snugpack.runner import Runner
from snugpack.runner.memory import is_out_of_memory
from snugpack.savings import Savings

_MOST_STATES = 4  # in one step, such as the policy, the policy without a graph, and the model without its adapter


@dataclass
class _Step:
    lookahead: Lookahead
    obstacles: dict[bool, str | None] = field(default_factory=dict)  # for calls without a graph, and with one
    copies: Counter[bytes] = field(default_factory=Counter)


class StepSharing:
    def __init__(self, model: PreTrainedModel, runner: Runner, savings: Savings, room: Room) -> None:
        self._model, self._runner, self._savings, self._room = model, runner, savings, room
        self._backbone, self._packing = runner.model, runner.planner.packing
        self.kept = KeptPrefixes(self._backbone, savings)
        self._step: _Step | None = None
        self._given_up: str | None = None  # why no later step keeps anything
        self._trained: Hashable = None  # the model's state in the last call that had a graph

    def begin(self, lookahead: Lookahead) -> None:
        self._step = _Step(lookahead)

    def end(self) -> None:
        self._step = None
        self.kept.settle_and_drop()

    # A call's passes.

    def plan(self, found: Capabilities, call: PaddedCall, *, all_logits: bool) -> list[CallPass]:
        """Return none, unless the step gives this call a kept prefix or rows that are likely to have no gradient."""
        step = self._step
        if step is None or not found.call_layout.causal:
            return []
        lookahead = step.lookahead
        if not lookahead.calls:
            if lookahead.micro_batches > 1 and _has_graph(call):
                self._say("the step's micro-batches hold no input_ids, so its rows cannot be seen beforehand")
            return []
        layout = replace(found.call_layout, mode=self._packing.mode, device=call.device.type)
        shares = layout.shares and is_worth_keeping(lookahead.uses, lookahead.uses.most_used(), layout)
        if not (shares or lookahead.has_idle_rows):
            return []
        obstacle = self._obstacle(step, call) or self._given_up or obstacles.of_rows(found, call, lookahead.width)
        if obstacle:
            if shares:
                self._say(obstacle)
            return []
        layout, paths = layout.for_call(call)
        assert isinstance(layout, ForestLayout)
        layout.check_marks(call.columns)
        paths = [with_all_columns(path, layout, call) for path in paths]
        demand = Demand(cells=max(lookahead.cells, call.mask.size), trains=lookahead.trains, all_logits=all_logits)
        shared = self._shared(step, found, layout, paths, demand) if shares else SharedPrefixes([])
        return self._passes(step, layout, copies_apart(paths, step.copies) if call.has_dropout else paths, shared)

    def _obstacle(self, step: _Step, call: PaddedCall) -> str | None:
        graph = _has_graph(call)
        if graph not in step.obstacles:
            step.obstacles[graph] = obstacles.of_model(self._backbone, graph=graph)
        return obstacles.of_call(call) or step.obstacles[graph]

    def _shared(
        self, step: _Step, found: Capabilities, layout: ForestLayout, paths: list[TokenPath], demand: Demand
    ) -> SharedPrefixes:
        """Return the prefixes for the model as it is now. They are chosen when the step first has it so."""
        call, kept = layout.call, self.kept
        assert call is not None
        inputs = repr(call.options), tuple(paths[0].columns), torch.is_inference_mode_enabled()
        state, graph = (found.state, inputs, model_state(self._backbone)), _has_graph(call)
        if graph:
            self._trained = state
        elif demand.trains and not call.has_dropout:
            graph = state == self._trained  # KTO scores the same prompts without a graph before it trains on them
        if (state, graph) in kept.by_state:
            return kept.by_state[state, graph]
        if kept.interruption or len(kept.by_state) == _MOST_STATES:
            self._give_up(kept.interruption or "the model changes from call to call")
            return SharedPrefixes([])
        allowance = partial(self._allowance, demand, found.call_keeping.token_bytes, graph)
        shared = SharedPrefixes(choose_prefixes(step.lookahead, layout, paths, allowance, graph=graph))
        kept.add((state, graph), shared)
        return shared

    def _allowance(self, demand: Demand, token_bytes: int, graph: bool, wanted: int) -> Allowance:
        wanted = min(wanted, self._packing.budget or wanted)
        allowed = self._room.allowance(self._model, demand, wanted, token_bytes, graph=graph)
        if allowed.tokens < wanted:
            say_once("snugpack.packed has no room for all that a step's calls share, so it keeps the most used.")
        return allowed

    def _passes(
        self, step: _Step, layout: ForestLayout, paths: list[TokenPath], shared: SharedPrefixes
    ) -> list[CallPass]:
        starts = [(0, NOTHING) if COPY in path.columns else shared.find(path) for path in paths]
        known = [len(tokens) for _, tokens in starts]
        idle = [torch.is_grad_enabled() and step.lookahead.is_idle(path) for path in paths]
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
            Computed(output, one.forest.computed, list(one.sees), self._may_be_idle(one.paths))
            for one, (_, output) in zip(passes, ran, strict=True)
        ]
        self.kept.gradient.note_call({prefix for one in passes for prefix in one.sees})
        outputs = self.kept.gradient.as_one_node(results, graph_is_shared=bool(hooked))
        return ran[0][0].layout.padded_output([one for one, _ in ran], outputs)

    def run_alone(self, compute: Callable[[], Any], tokens: int, call: PaddedCall | None = None) -> Any:
        """Run a call that sees no kept prefix. It still skips its backward if its gradient is zero."""
        self.kept.gradient.note_call()
        step = self._step
        if step is None or call is None or not _has_graph(call) or self._obstacle(step, call):
            return compute()
        if call.returns_more:  # its hidden states have to stay on the way to the output
            return compute()
        hooked = obstacles.hooked_layers(self._backbone)
        with without_reentering(self._backbone), obstacles.changes_by_hooks(hooked) as changed:
            output = compute()
        if changed:
            return output
        return self.kept.gradient.as_one_node(
            [Computed(output, tokens, (), self._may_be_idle(call.paths({}, call.mask)))], graph_is_shared=bool(hooked)
        )[0]

    def _may_be_idle(self, paths: Sequence[TokenPath]) -> bool:
        """To look at a gradient is to wait for the card, so there only rows that are expected to have none are."""
        step = self._step
        return device_of(self._backbone).type == "cpu" or (step is not None and all(map(step.lookahead.is_idle, paths)))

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
                    self.kept.gradient.prefixes.append(prefix)
        return True

    def _give_up(self, reason: str) -> None:
        self._given_up = reason
        self.kept.settle_and_drop()
        self._say(reason)

    def _say(self, reason: str) -> None:
        name = type(self._model).__name__
        say_once(f"snugpack.packed shares {name}'s prefixes only within each call: {reason}.")


def _has_graph(call: PaddedCall) -> bool:
    return torch.is_grad_enabled() and call.has_gradient

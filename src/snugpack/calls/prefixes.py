"""The prefixes that a step's calls share, for one state of one model, and the passes of a call that hang from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugpack.attach.checkpointing import checkpointing
from snugpack.attach.model import outside_inference_mode
from snugpack.attention.kept import Kept, Seen
from snugpack.calls.state import Snapshot
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.outputs import followed_by, token_rows
from snugpack.plan.batches import Forest
from snugpack.plan.planner import Pass
from snugpack.plan.sample import NOTHING, Ints, TokenPath
from snugpack.plan.shared import PrefixIndex, after_kept
from snugpack.runner import Runner

_OUTPUTS = "outputs"  # their place among what is kept


class PrefixPass:
    """Shared prefixes that are computed together, when a call first needs one of them."""

    def __init__(self, forest: Forest, paths: Sequence[TokenPath], *, graph: bool, checkpointed: bool) -> None:
        self.forest, self.paths, self.graph, self._checkpointed = forest, paths, graph, checkpointed
        self.kept: Kept | None = None
        self.ends: list[Tensor] = []  # the outputs with their graph, from which it goes backward
        self.state: Snapshot | None = None  # the model's, when that graph was made
        self.went_backward = False
        self.is_open = True  # whether later calls may still add to its gradient

    def compute(self, runner: Runner, layout: ForestLayout) -> None:
        with torch.set_grad_enabled(self.graph), checkpointing(runner.model, True if self._checkpointed else None):
            kept = Kept()
            (output,) = runner.run([_pass(replace(layout, keep=kept), self.forest, self.paths)]).returned
            rows = token_rows(output)
            kept.add(_OUTPUTS, *rows)
        self.kept, self.ends = kept, [one for one in rows if one.requires_grad]
        self.state = Snapshot(runner.model) if self.graph else None

    def backward(self, *, accumulates: bool) -> dict[Tensor, Tensor]:
        """Go backward from what has collected: into each weight's ``.grad``, or else into the result.

        The graph stays, since a call may yet go backward. It is freed with the last reference to it.
        """
        if self.state is None or not self.has_gradient:
            return {}
        self.went_backward = True
        with (
            self.state.restored(),
            outside_inference_mode(),
            torch.autocast(self.ends[0].device.type, enabled=False),
        ):
            seeds = list(map(torch.zeros_like, self.ends))  # on its way, backward picks up what has collected
            if accumulates:
                torch.autograd.backward(self.ends, seeds, retain_graph=True)
                return {}
            grads = torch.autograd.grad(self.ends, self.state.weights, seeds, retain_graph=True, allow_unused=True)
        return {weight: grad for weight, grad in zip(self.state.weights, grads, strict=True) if grad is not None}

    @property
    def has_gradient(self) -> bool:
        """Whether some has collected since it last went backward."""
        found = [tensor.grad.any() for tensor in self.collectors if tensor.grad is not None]
        return bool(found and torch.stack(found).any())

    @property
    def collectors(self) -> list[Tensor]:
        """The tensors in whose ``.grad`` the calls' gradient collects."""
        return [tensor for tensor in self.kept.tensors if tensor.requires_grad] if self.kept else []


class SharedPrefixes:
    def __init__(self, passes: Sequence[PrefixPass]) -> None:
        self.passes = passes
        self._index = PrefixIndex([one.forest for one in passes], [one.paths for one in passes])

    def find(self, path: TokenPath) -> tuple[int, Ints]:
        """Return the number of the pass that has most of a path's start, and where those tokens stand in it."""
        return self._index.find(path) if self.passes else (0, NOTHING)


class CallPass:
    """Some of a call's rows, without the tokens that are kept."""

    def __init__(
        self,
        layout: ForestLayout,
        paths: Sequence[TokenPath],
        numbers: list[int],
        shared: SharedPrefixes,
        starts: Sequence[tuple[int, Ints]],
    ) -> None:
        """``numbers`` choose among the call's ``paths``, and among what ``shared`` has found of their ``starts``."""
        self.layout, self.paths, self._numbers = layout, [paths[number] for number in numbers], numbers
        self.forest, seen = after_kept(layout.build(self.paths, layout.shares), [starts[n] for n in numbers])
        self.sees = {shared.passes[number]: tokens for number, tokens in seen.items()}

    def compute(self, runner: Runner) -> tuple[Pass, Any]:
        """Return the pass, and the model's output for its own tokens followed by that for the kept ones."""
        earlier = tuple(Seen(prefix.kept, tokens) for prefix, tokens in self.sees.items() if prefix.kept)
        one = _pass(replace(self.layout, earlier=earlier), self.forest, self.paths, self._numbers)
        (output,) = runner.run([one]).returned
        return one, followed_by(output, [seen.at(_OUTPUTS) for seen in earlier])


def _pass(layout: ForestLayout, forest: Forest, paths: Sequence[TokenPath], numbers: Sequence[int] = ()) -> Pass:
    return Pass(layout=layout, batch=forest, paths=paths, weights=np.zeros(len(paths)), numbers=numbers)

"""Choose the prefixes to keep, from the rows that a step is expected to bring and from its first call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from snugpack.attach.model import embedding_rows
from snugpack.attention.rule import Unpackable
from snugpack.calls.lookahead import Expected, Lookahead
from snugpack.calls.prefixes import PrefixPass
from snugpack.calls.room import Allowance
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.forest import ForestLayout, count_after
from snugpack.plan.copies import copy_numbers
from snugpack.plan.costs import pass_cost
from snugpack.plan.prefixes import common_length
from snugpack.plan.sample import POSITION, TYPES, TokenPath
from snugpack.plan.shared import Uses, idle_apart


def is_worth_keeping(uses: Uses, marked: np.ndarray, layout: Layout) -> bool:
    return uses.is_worth_keeping(marked, layout.least_saving() if layout.mode == "auto" else 0, price_of_pass(layout))


def price_of_pass(layout: Layout) -> int:
    """Under ``mode=tree``, whatever can be shared is."""
    return 0 if layout.mode == "tree" else pass_cost(layout.device)


def with_all_columns(path: TokenPath, layout: ForestLayout, call: PaddedCall) -> TokenPath:
    """Spell out the columns that a path may lack, so that those of different calls can be compared."""
    places = np.arange(len(path))
    positions = places if layout.counts_after is None else count_after(path.tokens, layout.counts_after)
    types = {name: np.zeros_like(places) for name in TYPES if name in call.columns}
    return replace(path, columns={"position_ids": positions, POSITION: places, **types, **path.columns})


def choose_prefixes(
    lookahead: Lookahead,
    layout: ForestLayout,
    first: Sequence[TokenPath],
    allowance: Callable[[int], Allowance],
    *,
    graph: bool,
) -> list[PrefixPass]:
    """``layout`` serves the call with the paths ``first``. ``allowance`` says how many of some tokens fit.

    A micro-batch may hold rows for other models too, so only those of the field that this call comes from are kept.
    """
    rows = [(path, number) for number, one in enumerate(lookahead.calls) for path in _paths_of(one, layout)]
    assert layout.call is not None
    if layout.call.has_dropout:  # each copy of a row gets draws of its own
        rows = [row for row, copy in zip(rows, copy_numbers(path.tokens for path, _ in rows), strict=True) if not copy]
    if not rows:
        return []
    paths, fields = [path for path, _ in rows], [lookahead.calls[number].field for _, number in rows]
    field = fields[int(np.argmax([common_length(path.tokens, first[0].tokens) for path in paths]))]
    members = [member for member, own in enumerate(fields) if own == field]
    uses = Uses.count(paths, [number for _, number in rows]).only_on(members)
    marked = uses.most_used()
    if not is_worth_keeping(uses, marked, layout):
        return []
    allowed = allowance(int(marked.sum()))
    marked = uses.most_used(allowed.tokens)
    if not is_worth_keeping(uses, marked, layout):
        return []
    lengths = uses.prefix_lengths(marked)
    members = [member for member in members if lengths[member]]
    starts = [paths[member].take(slice(lengths[member])) for member in members]
    idle = [graph and lookahead.is_idle(paths[member]) for member in members]
    groups = [[starts[n] for n in group] for group in idle_apart(starts, idle, [0] * len(idle), price_of_pass(layout))]
    return [PrefixPass(layout.build(own, True), own, graph=graph, checkpointed=allowed.checkpointed) for own in groups]


def _paths_of(expected: Expected, layout: ForestLayout) -> list[TokenPath]:
    """Return the paths that these rows would have in a call like the layout's, or none if they cannot have any."""
    like, ids = layout.call, expected.input_ids
    assert like is not None
    if ids.min() < 0 or ids.max() >= embedding_rows(like.backbone):
        return []
    arguments = {"input_ids": ids, "attention_mask": expected.attention_mask}
    if "position_ids" in like.columns:  # callers number the real tokens
        arguments["position_ids"] = expected.attention_mask.cumsum(-1) - 1
    with suppress(Unpackable):
        serving, paths = layout.for_call(PaddedCall(like.backbone, arguments))
        if isinstance(serving, ForestLayout):
            return [with_all_columns(path, layout, like) for path in paths]
    return []

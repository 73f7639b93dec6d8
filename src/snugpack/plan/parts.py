"""The forest of each pass, where a step's forest is computed in parts."""

from collections.abc import Iterator, Sequence

import numpy as np

from snugpack.plan.batches import Forest, find_predictions
from snugpack.plan.keeping import Part
from snugpack.plan.sample import NOTHING, Ints, TokenPath


def build_parts(
    whole: Forest, paths: Sequence[TokenPath], parts: Sequence[Part]
) -> Iterator[tuple[Forest, list[int], list[TokenPath]]]:
    """For each part of the forest of ``paths``: its own forest, the members that it serves, and their paths.

    A prediction is made in the pass that has its token, so those paths have no other labels. A kept prefix serves
    only members that predict something in it.
    """
    local = np.empty(len(whole.tokens), dtype=np.int64)  # where a token of the whole stands among a pass's keys
    kept: list[Ints] = []
    for part in parts:
        spans = list(zip(part.members.tolist(), part.starts.tolist(), part.ends.tolist(), strict=True))
        stretches = [whole.places[member][start:end] for member, start, end in spans]
        own = max(stretches, key=len) if part.keeps else np.unique(np.concatenate(stretches))
        earlier = np.concatenate([NOTHING, *kept[: part.level]])
        kept[part.level :] = [own] * part.keeps
        local[earlier] = len(own) + np.arange(len(earlier))
        local[own] = np.arange(len(own))
        if part.keeps:
            spans = [span for span in spans if np.ptp(np.searchsorted(paths[span[0]].at, span[1:]))]
        served = [paths[member].predicting(start, end) for member, start, end in spans]
        places = [local[whole.places[member][:end]] for member, _, end in spans]
        offsets, sees = runs_of(whole, own, local)
        forest = Forest(
            tokens=whole.tokens[own],
            columns={name: values[own] for name, values in whole.columns.items()},
            places=[row[start:].copy() for row, (_, start, _) in zip(places, spans, strict=True)],
            predictions=find_predictions(served, places),
            positions=whole.positions[own],
            offsets=offsets,
            sees=sees,
            earlier=whole.positions[earlier],
        )
        yield forest, [member for member, _, _ in spans], served


def runs_of(whole: Forest, own: Ints, local: Ints) -> tuple[Ints, tuple[Ints, ...]]:
    """Return the offsets of the runs that the ``own`` tokens make, and what each sees, as ``local`` numbers it.

    A run that only continues the one before it is joined to that.
    """
    runs = np.searchsorted(whole.offsets, own, side="right") - 1
    offsets: list[int] = []
    sees: list[Ints] = []
    for first in np.flatnonzero(np.r_[True, (np.diff(own) != 1) | (np.diff(runs) != 0)]).tolist():
        seen = local[np.r_[whole.sees[runs[first]], whole.offsets[runs[first]] : own[first]]]
        if not sees or not np.array_equal(seen, np.r_[sees[-1], offsets[-1] : first]):
            offsets.append(first)
            sees.append(seen)
    return np.array([*offsets, len(own)]), tuple(sees)

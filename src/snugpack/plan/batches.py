"""A pass's tokens as the model gets them: a forest, or padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import NOTHING, POSITION, Ints, TokenPath, column_names


@dataclass(frozen=True, eq=False)
class Predictions:
    """The loss's view of a pass: the output at flat index ``at[i]`` predicts ``targets[i]``, and no pair repeats.

    ``slots`` gives the pair of every supervised token, path after path in the order that they were given.
    """

    at: Ints
    targets: Ints
    slots: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    tokens: Ints
    columns: dict[str, Ints]  # each in the shape of the tokens
    places: list[Ints]  # for each path, the flat index of each of its tokens
    predictions: Predictions

    @property
    def computed(self) -> int:
        return self.tokens.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Forest(Batch):
    """Run ``r`` is ``tokens[offsets[r]:offsets[r + 1]]``. It sees itself and the earlier tokens ``sees[r]``.

    ``earlier`` has the positions of the tokens kept from earlier passes. Those are numbered after the pass's own.
    """

    positions: Ints
    offsets: Ints
    sees: tuple[Ints, ...]
    earlier: Ints = field(default_factory=lambda: NOTHING)

    @property
    def key_positions(self) -> Ints:
        return np.concatenate([self.positions, self.earlier])


@dataclass(frozen=True, eq=False, kw_only=True)
class Padded(Batch):
    """One row for each path, padded on the right: ``tokens`` is ``[paths, longest]``."""

    lengths: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedRows(Padded):
    """Padded rows, of which only the cells at the flat indices ``distinct`` hold something new.

    Cell ``c`` has the same state as cell ``distinct[copies[c]]``. Padding is mapped to the first.
    """

    distinct: Ints
    copies: Ints
    forest: Forest  # of the distinct tokens, in the same order

    @property
    def computed(self) -> int:
        return len(self.distinct)


def build_forest(paths: Sequence[TokenPath], *, share: bool = True) -> Forest:
    """Merge paths so that each shared prefix appears once, or with ``share=False`` lay them end to end, in order.

    The paths ``a b c``, ``a b d e`` and ``x y`` give::

        tokens     a b c d e x y
        positions  0 1 2 2 3 0 1
        runs       [a b c] sees nothing earlier; [d e] sees a b; [x y] sees nothing earlier

    A run also ends where a view begins.
    """
    if share:
        prefixes = find_prefixes(paths)
        order, shared = prefixes.order.tolist(), prefixes.shared.tolist()
    else:
        order, shared = list(range(len(paths))), [0] * len(paths)
    tokens, positions, offsets, sees = [NOTHING], [NOTHING], [0], []
    columns: dict[str, list[np.ndarray]] = {name: [NOTHING] for name in column_names(paths)}
    places = [NOTHING] * len(paths)
    nodes = NOTHING  # where the current path's tokens stand in the pass
    for index, common in zip(order, shared, strict=True):
        path = paths[index]
        nodes = places[index] = np.concatenate([nodes[:common], offsets[-1] + np.arange(len(path) - common)])
        tokens.append(path.tokens[common:])
        positions.append(path.columns.get(POSITION, np.arange(len(path)))[common:])
        for name, values in columns.items():
            values.append(path.column(name)[common:])
        hidden = [NOTHING, *(view.hidden for view in path.views)]
        edges = [0, *(min(view.start, len(path)) for view in path.views), len(path)]
        for unseen, (start, end) in zip(hidden, pairwise(edges), strict=True):
            start = max(start, common)
            if start < end:
                sees.append(np.delete(nodes[:start], unseen) if len(unseen) else nodes[:start])
                offsets.append(offsets[-1] + end - start)
    return Forest(
        tokens=np.concatenate(tokens),
        columns={name: np.concatenate(values) for name, values in columns.items()},
        places=places,
        predictions=find_predictions(paths, places),
        positions=np.concatenate(positions),
        offsets=np.array(offsets),
        sees=tuple(sees),
    )


def build_padded(paths: Sequence[TokenPath], pad_id: int = 0) -> Padded:
    tokens = pad_arrays([path.tokens for path in paths], pad_id)
    places = [row * tokens.shape[1] + np.arange(len(path)) for row, path in enumerate(paths)]
    return Padded(
        tokens=tokens,
        columns={name: pad_arrays([path.column(name) for path in paths], 0) for name in column_names(paths)},
        places=places,
        predictions=find_predictions(paths, places),
        lengths=np.array([len(path) for path in paths], dtype=np.int64),
    )


def build_shared_rows(paths: Sequence[TokenPath], pad_id: int = 0, *, share: bool = True) -> SharedRows:
    """Predictions are read at the distinct cells, so that those which several paths make are made once."""
    padded, forest = build_padded(paths, pad_id), build_forest(paths, share=share)
    distinct, copies = find_distinct(forest, padded.places, padded.tokens.size)
    places = [distinct[copies[cells]] for cells in padded.places]
    fields = {**vars(padded), "predictions": find_predictions(paths, places)}
    return SharedRows(**fields, distinct=distinct, copies=copies, forest=forest)


def find_distinct(forest: Forest, places: Sequence[Ints], cells: int) -> tuple[Ints, Ints]:
    """``distinct`` and ``copies`` of ``SharedRows``, for a forest whose paths are in the cells ``places``."""
    nodes, real = np.concatenate(forest.places), np.concatenate(places)
    copies = np.zeros(cells, dtype=np.int64)
    copies[real] = nodes
    return real[np.unique(nodes, return_index=True)[1]], copies


def pad_arrays(rows: Sequence[np.ndarray], filling: int, *, left: bool = False) -> np.ndarray:
    """Whole numbers come out as int64, and others as float32."""
    width = max(map(len, rows))
    dtype = np.float32 if any(row.size and row.dtype.kind == "f" for row in rows) else np.int64
    result = np.full((len(rows), width, *rows[0].shape[1:]), filling, dtype=dtype)
    for into, row in zip(result, rows, strict=True):
        into[slice(width - len(row), None) if left else slice(len(row))] = row
    return result


def find_predictions(paths: Sequence[TokenPath], places: Sequence[Ints]) -> Predictions:
    at = np.concatenate([NOTHING, *(own[path.at] for path, own in zip(paths, places, strict=True))])
    targets = np.concatenate([NOTHING, *(path.targets for path in paths)])
    pairs, slots = np.unique((at << 32) + targets, return_inverse=True)
    return Predictions(pairs >> 32, pairs & 0xFFFFFFFF, slots)

"""Find the best layout that is exact with pictures, by trying one of the data's own against the stock call."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from snugpack.attach.model import device_of, replaced, stock_model
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import Unpackable
from snugpack.errors import SnugpackError
from snugpack.layouts.base import Layout
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.padded import SingleLayout
from snugpack.plan.sample import TYPES, TokenPath
from snugpack.probe.comparison import Trial, unpackable_on_error
from snugpack.probe.layout import find_rows_layout
from snugpack.vision.inputs import PICTURE_INPUTS
from snugpack.vision.passes import Load, PicturePasses
from snugpack.vision.tower import Vision


def find_picture_layout(
    model: nn.Module, layout: Layout, specimen: TokenPath, load: Load, call: Callable[..., Any] | None = None
) -> Layout:
    """``layout`` is the model's for text, as the run has set it. ``specimen`` is a path with a picture."""
    picture = min(specimen.pictures, key=lambda one: one.end - one.start)
    piece = specimen.take(slice(picture.start, picture.end))
    piece = replace(piece, columns={name: piece.columns[name] for name in TYPES if name in piece.columns})
    tensors = load(picture)
    piece = replace(piece, pictures=(replace(piece.pictures[0], source=tensors),))
    obstacle = layout.obstacle
    try:
        others = sorted(tensors.keys() - set(PICTURE_INPUTS))
        if others:
            raise Unpackable(f"its pictures come with {others[0]}")
        if isinstance(layout, SingleLayout) or not all(layout.picture_marks.values()):
            raise Unpackable(obstacle or "its token types change what each token sees")
        with inspecting(model, device_of(model)):
            vision, trial = Vision(model), Trial(model, True, call or model)
            paths = _paths(trial, piece)
            expected = _stock_outputs(trial, paths[-1], specimen, load)
            tolerance = trial.tolerance_for(lambda: _stock_outputs(trial, paths[-1], specimen, load), expected)
            for candidate in _candidates(trial, layout, specimen, vision.token):
                try:
                    with unpackable_on_error():
                        pictures = PicturePasses(vision, lambda one: one.source, merges=candidate.shares)
                        off = trial.distance(_outputs(trial, replace(candidate, pictures=pictures), paths), expected)
                    if not off <= tolerance:
                        raise Unpackable(f"with a picture, its packed outputs differ from the stock ones by {off:.1e}")
                    return replace(candidate, obstacle=candidate.obstacle or obstacle)
                except Unpackable as reason:
                    obstacle = str(reason)
    except Unpackable as reason:
        obstacle = str(reason)
    return SingleLayout(obstacle=obstacle).set_like(layout)


def foresee_pictures(model: nn.Module, layout: Layout, specimen: TokenPath, token: int | None) -> Layout:
    """Return what ``find_picture_layout`` would try first. That needs no tower, so ``model`` may be a miniature."""
    with inspecting(model, device_of(model)):
        return next(_candidates(Trial(model, True, model), layout, specimen, token))


def _candidates(trial: Trial, layout: Layout, specimen: TokenPath, token: int | None) -> Iterator[Layout]:
    """Yield layouts, the best first. Rounding could hide tokens that see later ones, so that is tried on its own."""
    if not layout.packs:
        yield layout
        return
    marks = [values for name, values in specimen.columns.items() if name in TYPES]
    both_ways = bool(marks) and _sees_ahead(trial, specimen, 3)
    beyond = any(((values != 0) != (specimen.tokens == token)).any() for values in marks)
    if both_ways and (beyond or _sees_ahead(trial, specimen, 4)):
        yield replace(trial.stock, obstacle="its tokens see later ones, beyond their own picture").set_like(layout)
        return
    if not both_ways:
        yield layout
    if both_ways or isinstance(layout, ForestLayout):
        obstacle = "a picture's tokens see each other in both directions" if both_ways else None
        yield replace(find_rows_layout(trial.model, trial.call), obstacle=obstacle).set_like(layout)
    yield trial.stock.set_like(layout)


def _sees_ahead(trial: Trial, specimen: TokenPath, end: int) -> bool:
    """Whether the tokens before ``end`` depend on later ones, if those at 1 to 3 and 6 to 8 are marked as pictures."""
    tokens, other = trial.paths[3].tokens, trial.paths[4].tokens
    columns = {name: np.array([0, 1, 1, 1, 0, 0, 1, 1, 1, 0]) for name in TYPES if name in specimen.columns}
    paths = (TokenPath(row[:10], columns=columns) for row in (tokens, np.r_[tokens[:end], other[::-1]]))
    with unpackable_on_error():
        one, two = (trial.outputs(trial.stock, trial.stock.build([path], False))[:end] for path in paths)
    return not trial.distance(two, one) <= trial.leak


def _paths(trial: Trial, piece: TokenPath) -> list[TokenPath]:
    """Return the picture after two different starts. The last path shares the later of those."""
    one, two = (path.tokens.astype(np.int64) for path in trial.paths[3:])
    first, second = sorted([one[:2], two[2:5]], key=np.ndarray.tobytes)
    paths, (picture,) = [], piece.pictures
    for before, after in (first, one[5:]), (second, one[3:7]), (second, two[5:]):
        columns = {name: np.pad(values, (len(before), len(after))) for name, values in piece.columns.items()}
        moved = replace(picture, start=len(before), end=len(before) + len(piece))
        paths.append(TokenPath(np.r_[before, piece.tokens, after], columns=columns, pictures=(moved,)))
    return paths


def _stock_outputs(trial: Trial, path: TokenPath, specimen: TokenPath, load: Load) -> Tensor:
    """If the stock model refuses the trial's path, either the data is at fault or the picture needs its own text."""
    try:
        with unpackable_on_error():
            return _outputs(trial, SingleLayout(pictures=PicturePasses(None, lambda one: one.source)), [path])
    except Unpackable:
        try:
            _outputs(trial, SingleLayout(pictures=PicturePasses(None, load)), [specimen])
        except (ValueError, IndexError) as error:
            raise SnugpackError(
                f"{type(stock_model(trial.model)).__name__} refuses a row's pictures: {error}"
            ) from None
        raise


def _outputs(trial: Trial, layout: Layout, paths: list[TokenPath]) -> Tensor:
    """Return the last path's hidden states. Logits for all of a picture's tokens could take gigabytes."""
    batch, head = layout.build(paths, layout.shares), stock_model(trial.model).get_output_embeddings()
    headless = nullcontext() if head is None else replaced(head, "forward", nn.Identity().forward)
    with headless, layout.attached(trial.model, batch, paths):
        result = trial.call(**layout.inputs(trial.model, batch, paths))
    return result["logits" if "logits" in result else "last_hidden_state"].flatten(0, 1)[batch.places[-1]].float()

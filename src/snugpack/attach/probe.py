"""Find out whether a model can be packed, by trying it. There is no list of names.

Every check is a forward call on a few dozen tokens, so it also works on sharded and quantised models.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugpack.attach.attention import RunsAttachment
from snugpack.attach.forest import ForestLayout
from snugpack.attach.layout import Layout, PaddedLayout, SingleLayout, attached
from snugpack.attach.model import device_of, embedding_rows, find_backbone, padding_id, stock_model
from snugpack.attach.rows import RowsLayout
from snugpack.attach.tokenwise import find_tokenwise
from snugpack.attach.trial import inspecting
from snugpack.attention.rule import Unpackable
from snugpack.notices import say_once
from snugpack.plan.batches import Batch, build_forest
from snugpack.plan.sample import TYPES, TokenPath


def probe(model: nn.Module, *, causal: bool = True, call: Callable[..., Any] | None = None) -> Layout:
    """The best layout that is exact. ``model`` may be wrapped, and ``call`` stands in for calling it."""
    with inspecting(model, device_of(model)):
        trial = Trial(model, causal, call or model)
        return replace(_best_layout(trial), picture_marks=_picture_marks(trial))


def _best_layout(trial: "Trial") -> Layout:
    try:
        with unpackable_on_error():
            forest = _check_forest(trial)
        return _try_varlen(trial, forest) if trial.device.type == "cuda" else forest
    except Unpackable as error:
        stock = replace(trial.stock, obstacle=str(error))
    if not trial.causal:
        return stock
    if not _is_causal(trial):
        return SingleLayout(obstacle="it is not causal, since a token's output depends on what follows it")
    try:
        with unpackable_on_error():
            return _check_rows(trial, stock)
    except Unpackable:
        return stock


def _picture_marks(trial: "Trial") -> dict[str, bool]:
    stock, marks = stock_model(trial.model), {}
    if stock.config.get_text_config() is not stock.config:
        for name in (name for name in TYPES if name in inspect.signature(type(stock).forward).parameters):
            paths = [replace(path, columns={name: path.column(name)}) for path in trial.paths]
            marked = trial.outputs(trial.stock, trial.stock.build(paths, False))
            marks[name] = trial.distance(marked, trial.expected) <= trial.tolerance
    return marks


@contextmanager
def unpackable_on_error() -> Iterator[None]:
    """Whatever a model cannot do packed, it can do padded."""
    try:
        yield
    except (torch.OutOfMemoryError, Unpackable):
        raise
    except Exception as error:
        if "_Mask" in str(error):
            raise Unpackable("its attention reads the mask by itself") from None
        raise Unpackable(f"a packed pass raises {type(error).__name__}: {error}") from None


def probe_paths(model: nn.Module) -> list[TokenPath]:
    """Five paths of ordinary tokens: a lone one, a repeat of it, and three with a common start."""
    config = stock_model(model).config
    names = ("pad_token_id", "image_token_id", "video_token_id", "audio_token_id")
    special = [getattr(own, name, None) for own in (config, config.get_text_config()) for name in names]
    size = min(embedding_rows(model), getattr(config.get_text_config(), "vocab_size", 1000), 1000)
    ordinary = [token for token in range(size) if token not in special]
    t = np.random.default_rng(0).choice(ordinary[len(ordinary) // 4 :], 26)
    rows = t[:5], t[:5], t[5:10], np.r_[t[5:8], t[10:18]], np.r_[t[5:7], t[18:26]]
    return [TokenPath(row, row, shift=0) for row in rows]


class Trial:
    """Compares layouts with the stock model. If that gives no logits, its last hidden state is compared."""

    def __init__(self, model: nn.Module, causal: bool, call: Callable[..., Any]) -> None:
        self.model, self.causal, self.call, self.device = model, causal, call, device_of(model)
        self.paths = probe_paths(model)
        self.stock = PaddedLayout(causal=causal, pad_id=padding_id(model))
        self.layers: set[nn.Module] = set()  # those that have attended to runs
        self.rough = False  # whether anything computes in less than float32
        with stock_model(model).get_input_embeddings().register_forward_hook(self._note_precision):
            self.expected = self.outputs(self.stock, self.stock.build(self.paths, False))

    @property
    def tolerance(self) -> float:
        return 0.08 if self.rough else 1e-3

    def outputs(self, layout: Layout, batch: Batch) -> Tensor:
        """``[tokens, width]``, path after path."""
        attachment = layout.attachment(batch)
        with attached(self.model, attachment):
            result = self.call(**layout.inputs(batch, self.device))
        if isinstance(attachment, RunsAttachment):
            self.layers |= attachment.runs.layers
        values = result["logits"] if "logits" in result else result["last_hidden_state"]
        return values.flatten(0, 1)[np.concatenate(batch.places)].float()

    def error(self, layout: Layout, share: bool) -> float:
        return self.distance(self.outputs(layout, layout.build(self.paths, share)), self.expected)

    def distance(self, actual: Tensor, expected: Tensor) -> float:
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        errors = ((actual - expected).norm(dim=-1) / spread).nan_to_num(torch.inf)
        # In half precision a router may send single tokens elsewhere, which is no fault of packing.
        return float(errors.quantile(0.75) if self.rough else errors.max())

    def _note_precision(self, module: nn.Module, args: Any, embeddings: Tensor) -> None:
        kind = embeddings.device.type
        tf32 = kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        quantised = getattr(stock_model(self.model), "is_quantized", False)
        self.rough = embeddings.element_size() < 4 or torch.is_autocast_enabled(kind) or tf32 or quantised


def clearly_below(error: float, other: float) -> bool:
    """Rotary positions work from any start, so the usual way of counting wins unless another is clearly better."""
    return 4 * error + 1e-4 < other


def _check_forest(trial: Trial) -> ForestLayout:
    layout = ForestLayout(causal=trial.causal)
    error = trial.error(layout, trial.causal)
    if getattr(stock_model(trial.model).config.get_text_config(), "pad_token_id", None) == 1:
        other = replace(layout, counts_after=1)
        if clearly_below(its_error := trial.error(other, trial.causal), error):
            layout, error = other, its_error
    if not trial.layers:
        raise Unpackable("it does not use transformers' attention interface")
    _check_isolation(trial, layout)
    _check_positions(trial, layout)
    if not error <= trial.tolerance:
        raise Unpackable(f"its packed outputs differ from the stock ones by {error:.1e}")
    return layout


def _check_isolation(trial: Trial, layout: ForestLayout) -> None:
    """Make one sample's embeddings NaN. No leak is too small to carry that to a neighbour, in any precision."""
    flat = layout.build(trial.paths, False)
    start, end = flat.offsets[1:3].tolist()

    def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(-2, torch.arange(start, end, device=embeddings.device), torch.nan)

    with stock_model(trial.model).get_input_embeddings().register_forward_hook(poison):
        outputs = trial.outputs(layout, flat)
    if outputs[:start].isnan().any() or outputs[end:].isnan().any():
        raise Unpackable("state crosses from one sample to the next")


def _check_positions(trial: Trial, layout: ForestLayout) -> None:
    """Rounding can hide a model that counts tokens itself, and long passes may be the first to show it."""
    flat, length = build_forest(trial.paths, share=False), len(trial.paths[0])
    with _counting(trial.layers, len(flat.tokens)):
        outputs = trial.outputs(layout, flat)
    if not torch.equal(outputs[:length], outputs[length : 2 * length]) and torch.equal(
        outputs, trial.outputs(layout, replace(flat, positions=flat.positions * 2))
    ):
        raise Unpackable("it ignores position_ids")


def _is_causal(trial: Trial) -> bool:
    """Other tokens later in a row must change nothing, and a row padded in a batch must be what it is alone."""
    first, other = trial.paths[3:]
    changed = TokenPath(np.r_[first.tokens[:4], other.tokens[::-1], other.tokens][: len(first)])
    one, two = (trial.outputs(trial.stock, trial.stock.build([path], False)) for path in (first, changed))
    alone = trial.outputs(trial.stock, trial.stock.build(trial.paths[:1], False))
    return (
        trial.distance(two[:4], one[:4]) <= trial.tolerance / 100
        and trial.distance(trial.expected[: len(alone)], alone) <= trial.tolerance
    )


def _check_rows(trial: Trial, stock: PaddedLayout) -> RowsLayout:
    batch = stock.build(trial.paths, False)
    backbone, call = find_backbone(stock_model(trial.model)), partial(trial.outputs, stock, batch)
    head = stock_model(trial.model).get_output_embeddings()
    found = find_tokenwise(backbone, call, batch.tokens.shape, trial.tolerance)
    tokenwise = frozenset(module for module in found if head not in module.modules())
    layout = RowsLayout(obstacle=stock.obstacle, pad_id=stock.pad_id, tokenwise=tokenwise)
    if not tokenwise or not trial.error(layout, True) <= trial.tolerance:
        raise Unpackable
    return layout


def _try_varlen(trial: Trial, layout: ForestLayout) -> ForestLayout:
    fast = replace(layout, varlen=True)
    try:
        error = max(trial.error(fast, trial.causal), trial.error(fast, False))
        problem = None if error <= trial.tolerance else f"it is off by {error:.1e}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        problem = str(failure)
    if problem:
        say_once(f"Not using this card's variable-length attention kernel ({problem}). Results are the same.")
    return layout if problem else fast


@contextmanager
def _counting(layers: set[nn.Module], tokens: int) -> Iterator[None]:
    """Refuse attention layers that number the tokens of the pass, as Llama 4's do to scale far queries."""
    inside: list[bool] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if inside and func is torch.arange and len(result) == tokens:
                raise Unpackable("its attention layers count tokens instead of reading position_ids")
            return result

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: inside.append(True)))
            stack.enter_context(layer.register_forward_hook(lambda *_: inside.clear()))
        with Watch():
            yield

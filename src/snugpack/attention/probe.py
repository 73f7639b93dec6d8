"""Find out whether a model can be packed, by trying it. There is no list of names.

Every check is a forward call on a few dozen tokens, so it also works on sharded and quantised models.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugpack.attention.call import Fit, device_of, embedding_rows, inspecting, stock_model
from snugpack.attention.hook import RUNS
from snugpack.attention.rule import Unpackable
from snugpack.errors import say_once
from snugpack.plan.forest import Layout, pad, plant
from snugpack.plan.sample import Path


def probe(model: nn.Module, *, causal: bool = True) -> Fit:
    """``model`` may be wrapped. If it gives no logits for each token, its last hidden state is compared instead."""
    with inspecting(model):
        trial = _Trial(model, causal)
        try:
            fit = trial.check_architecture()
        except torch.OutOfMemoryError:
            raise
        except Unpackable as error:
            return Fit(causal=causal, obstacle=str(error))
        except Exception as error:  # whatever a model cannot do with runs, it can do padded
            return Fit(causal=causal, obstacle=f"a packed pass raises {type(error).__name__}: {error}")
        return trial.try_varlen(fit) if trial.device.type == "cuda" else fit


def probe_paths(model: nn.Module) -> list[Path]:
    """Five paths of ordinary tokens: a lone one, a repeat of it, and three with a common start."""
    stock = stock_model(model)
    special = getattr(stock.config.get_text_config(), "pad_token_id", None)
    ordinary = [token for token in range(min(embedding_rows(model), 1000)) if token != special]
    t = np.random.default_rng(0).choice(ordinary[len(ordinary) // 4 :], 26)
    rows = t[:5], t[:5], t[5:10], np.r_[t[5:8], t[10:18]], np.r_[t[5:7], t[18:26]]
    return [Path(row, np.arange(len(row)), row) for row in rows]


class _Trial:
    def __init__(self, model: nn.Module, causal: bool) -> None:
        self.model, self.causal, self.device = model, causal, device_of(model)
        self.paths = probe_paths(model)
        self.forest = plant(self.paths, share=causal)
        self.flat = plant(self.paths, share=False)
        self.layers: set[nn.Module] = set()
        self.rough = False  # whether anything computes in less than float32
        with stock_model(model).get_input_embeddings().register_forward_hook(self._note_precision):
            self.expected = self.outputs(Fit(causal=causal, obstacle="the reference"), pad(self.paths))

    def check_architecture(self) -> Fit:
        fits = [Fit(causal=self.causal)]
        if getattr(stock_model(self.model).config.get_text_config(), "pad_token_id", None) == 1:
            fits.append(Fit(causal=self.causal, first_position=2))  # RoBERTa counts from after its pad token
        error, fit = min(((self.error(fit, self.forest), fit) for fit in fits), key=self._rank)
        if not self.layers:
            raise Unpackable("it does not use transformers' attention interface")
        self.check_isolation(fit)
        self.check_positions(fit)
        if not error <= self.tolerance:
            raise Unpackable(f"its packed outputs differ from the stock ones by {error:.1e}")
        return fit

    def check_isolation(self, fit: Fit) -> None:
        """Make one sample's embeddings NaN. No leak is too small to carry that to a neighbour, in any precision."""
        start, end = self.flat.offsets[1:3].tolist()

        def poison(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(-2, torch.arange(start, end, device=embeddings.device), torch.nan)

        with stock_model(self.model).get_input_embeddings().register_forward_hook(poison):
            outputs = self.outputs(fit, self.flat)
        if outputs[:start].isnan().any() or outputs[end:].isnan().any():
            raise Unpackable("state crosses from one sample to the next")

    def check_positions(self, fit: Fit) -> None:
        """Rounding can hide a model that counts tokens itself, and long passes may be the first to show it."""
        with _counting(self.layers, len(self.flat.tokens)):
            outputs = self.outputs(fit, self.flat)
        length = len(self.paths[0])
        if not torch.equal(outputs[:length], outputs[length : 2 * length]) and torch.equal(
            outputs, self.outputs(fit, replace(self.flat, positions=self.flat.positions * 2))
        ):
            raise Unpackable("it ignores position_ids")

    def try_varlen(self, fit: Fit) -> Fit:
        fast = replace(fit, varlen=True)
        try:
            error = max(self.error(fast, self.forest), self.error(fast, self.flat))
            problem = None if error <= self.tolerance else f"it is off by {error:.1e}"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            problem = str(failure)
        if problem:
            say_once(f"Not using this card's variable-length attention kernel ({problem}). Results are the same.")
        return fit if problem else fast

    def outputs(self, fit: Fit, layout: Layout) -> Tensor:
        """``[tokens, width]``, path after path."""
        inputs = fit.inputs(layout, self.device)
        with fit.attached(self.model):
            result = self.model(**inputs)
        if RUNS in inputs:
            self.layers |= inputs[RUNS].layers
        values = result["logits"] if "logits" in result else result["last_hidden_state"]
        return values.flatten(0, 1)[layout.reads.at[layout.reads.slots]].float()

    def error(self, fit: Fit, layout: Layout) -> float:
        spread = (self.expected - self.expected.mean(-1, keepdim=True)).norm(dim=-1)
        errors = (self.outputs(fit, layout) - self.expected).norm(dim=-1) / spread
        # In half precision a router may send single tokens elsewhere, which is no fault of packing.
        return float(errors.nan_to_num(torch.inf).quantile(0.75) if self.rough else errors.max())

    @property
    def tolerance(self) -> float:
        return 0.08 if self.rough else 1e-3

    def _rank(self, attempt: tuple[float, Fit]) -> float:
        # Rotary positions work from any start, so 0 wins unless another is clearly better.
        error, fit = attempt
        return 4 * error + 1e-4 if fit.first_position else error

    def _note_precision(self, module: nn.Module, args: Any, embeddings: Tensor) -> None:
        kind = embeddings.device.type
        tf32 = kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        quantised = getattr(stock_model(self.model), "is_quantized", False)
        self.rough = embeddings.element_size() < 4 or torch.is_autocast_enabled(kind) or tf32 or quantised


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

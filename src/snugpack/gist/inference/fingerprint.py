"""Tie gists to the checkpoint that made them, in whatever precision a device has loaded it."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from snugpack.gist.scheme import Scheme
from snugpack.models.adapters import load_adapter
from snugpack.models.config import load_config
from snugpack.models.loading import load_weights
from snugpack.settings.model import Model

_SAMPLED = 4096


class Fingerprints:
    """Those of one model. ``settings`` name the checkpoint that it was loaded from, if there is one."""

    def __init__(self, model: Any, scheme: Scheme, settings: Model | None) -> None:
        self._model, self._scheme, self._settings = model, scheme, settings

    @cached_property
    def own(self) -> str:
        """Of the weights as they are stored, which float16 and 4 bits have rounded in other ways than bfloat16."""
        rounded = self._model.dtype == torch.float16 or getattr(self._model, "is_quantized", False)
        return self._reloaded("auto") if rounded else self._as_loaded

    def accepts(self, given: str) -> bool:
        """Version 0.1.0 wrote that of the weights as they were loaded, which on older cards is in float16."""
        return given == self._as_loaded or given == self.own or given == self._in_float16

    @cached_property
    def _as_loaded(self) -> str:
        return fingerprint(self._model, self._scheme)

    @cached_property
    def _in_float16(self) -> str:
        return self._as_loaded if self._model.dtype == torch.float16 else self._reloaded(torch.float16)

    def _reloaded(self, dtype: Any) -> str:
        """In their stored format, weights are only mapped into memory."""
        if self._settings is None:
            return self._as_loaded
        settings = replace(self._settings, init="pretrained", config={}, quantize=None)
        with torch.random.fork_rng([]):
            model = load_weights(settings, load_config(settings), AutoModelForCausalLM, dtype)
            if settings.is_adapter:  # only weights that train escape being rounded to the base's format
                model = load_adapter(model, settings, trainable=dtype == "auto")
        return fingerprint(model, self._scheme)


def fingerprint(model: torch.nn.Module, scheme: Scheme) -> str:
    """A hash of the scheme and of weights spread over every tensor, so a 7B model needs no more time than a small one.

    Weights are rounded to bfloat16, so that loading them in that format changes nothing.
    """
    digest = hashlib.sha256(json.dumps([scheme.mode, scheme.k, scheme.tokens]).encode())
    for parameter in model.parameters():
        # Under an adapter, the base model's rows for the gist tokens are unused, and random.
        flat = torch.atleast_1d(parameter.detach())[: scheme.slot_gist].flatten()
        # An odd stride does not stay in one column of a matrix.
        sampled = flat[:: len(flat) // _SAMPLED | 1].to(torch.bfloat16).cpu().contiguous()
        digest.update(sampled.view(torch.int16).numpy().tobytes())
    return digest.hexdigest()

"""A base model's stored weights, read one at a time under the names that the model has for them."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from snugpack.errors import SnugpackError
from snugpack.models.config import load_config
from snugpack.models.source import as_stored, base_name, base_weight_files, explained
from snugpack.private.conversions import Conversion, Conversions
from snugpack.private.models import skipped_tensor_patterns
from snugpack.settings.model import Model


@dataclass(frozen=True)
class Piece:
    """Tensors that are made together, under the names that they are stored by."""

    file: Path  # of the base's, the one that they belong in
    size: int  # values
    make: Callable[[], dict[str, Tensor]]
    changed: bool = False
    loaded: bool = True  # False for what the model's class passes over


class BaseWeights:
    """Only the names and shapes of ``model`` are used, so it need hold no values."""

    def __init__(self, settings: Model, model: Any) -> None:
        self.files = base_weight_files(settings)
        self._settings, self._model, self._conversions = settings, model, Conversions(model)
        self._groups = self._conversions.of(self.files)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._group_of

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of most stored values."""
        floating = [tensor for tensor in self._stored.values() if tensor.is_floating_point()]
        kinds = {tensor.dtype for tensor in floating}
        return max(kinds, key=lambda kind: sum(tensor.numel() for tensor in floating if tensor.dtype == kind))

    def dtype_of(self, stored_name: str) -> torch.dtype:
        return self._stored[stored_name].dtype if stored_name in self._stored else self.dtype

    def passed_over(self) -> dict[str, Path]:
        """Return the tensors that belong to the model although its class does not load them.

        A layer for multi-token prediction is one. A head that the model no longer has is not.
        """
        if "num_hidden_layers" in self._settings.config:
            return {}
        loaded = {name for group in self._groups for name in group.patterns}
        rest = {name: file for name, file in self.files.items() if name not in loaded}
        own = type(self._model).__name__
        if own in (load_config(as_stored(self._settings)).architectures or [own]):
            return rest
        patterns = skipped_tensor_patterns(self._model)
        return {name: file for name, file in rest.items() if any(re.search(pattern, name) for pattern in patterns)}

    def resized(self) -> set[str]:
        """Return the model's tensors that are stored in another shape."""
        loaded = (item for group in self._groups for item in self._loaded_shapes(group).items())
        return {name for name, shape in loaded if shape != self.shapes.get(name, shape)}

    def read(self, name: str) -> Tensor:
        """Return a copy in float32. Embeddings get the model's number of rows, as ``embeddings.grow`` gives them."""
        tensor, shape = self._load(self._group_of[name])[name], self.shapes[name]
        if tensor.shape == shape:
            return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        if tensor.shape[1:] != shape[1:]:
            raise SnugpackError(
                f"{base_name(self._settings)} stores {name} as {list(tensor.shape)}, and the model needs {list(shape)}."
            )
        rows = torch.zeros(shape)
        rows[: len(tensor)] = tensor[: len(rows)]
        if tensor.dim() > 1:
            rows[len(tensor) :] = rows[: len(tensor)].mean(0)
        return rows

    def pieces(self, changed: Collection[str], value: Callable[[str], Tensor]) -> Iterator[Piece]:
        """Yield the whole checkpoint, with ``value(name)`` for each of the model's ``changed`` tensors."""
        for group in self._groups:
            names = list(group.patterns)
            size = sum(self._stored[name].numel() for name in names)
            if any(name in changed for name in self._loaded_shapes(group)):
                yield Piece(self.files[names[0]], size, partial(self._replaced, group, changed, value), changed=True)
            else:
                yield Piece(self.files[names[0]], size, partial(self._read, names))
        for name, file in self.passed_over().items():
            yield Piece(file, self._stored[name].numel(), partial(self._read, [name]), loaded=False)
        last = max(self.files.values())
        for name in changed:
            if name not in self:
                yield Piece(last, self.shapes[name].numel(), partial(self._added, name, value), changed=True)

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        """Each stored tensor's shape and dtype, without its values."""
        found = {}
        with explained(self._settings):
            for file in set(self.files.values()):
                with safe_open(file, "pt") as stored:
                    for name in stored.keys():  # noqa: SIM118
                        part = stored.get_slice(name)
                        shape = part.get_shape()
                        found[name] = torch.empty(shape, dtype=(part[:0] if shape else part[...]).dtype, device="meta")
        return found

    @cached_property
    def _group_of(self) -> dict[str, Conversion]:
        return {name: group for group in self._groups for name in self._loaded_shapes(group)}

    def _loaded_shapes(self, group: Conversion) -> dict[str, torch.Size]:
        loaded = self._conversions.load(group, {name: self._stored[name] for name in group.patterns})
        return {name: tensor.shape for name, tensor in loaded.items()}

    def _read(self, names: Collection[str]) -> dict[str, Tensor]:
        """A file stays mapped only as long as its tensors live."""
        tensors: dict[str, Tensor] = {}
        for file in {self.files[name] for name in names}:
            with safe_open(file, "pt") as stored:
                tensors |= {name: stored.get_tensor(name) for name in names if self.files[name] == file}
        return tensors

    def _load(self, group: Conversion) -> dict[str, Tensor]:
        return self._conversions.load(group, self._read(group.patterns))

    def _replaced(
        self, group: Conversion, changed: Collection[str], value: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        loaded = {name: value(name) if name in changed else self.read(name) for name in self._loaded_shapes(group)}
        stored = self._conversions.store(group, loaded)
        if stored.keys() != group.patterns.keys():
            raise SnugpackError(f"transformers cannot store {group.name} as {base_name(self._settings)} has it.")
        return stored

    def _added(self, name: str, value: Callable[[str], Tensor]) -> dict[str, Tensor]:
        return self._conversions.store_new({name: value(name)})

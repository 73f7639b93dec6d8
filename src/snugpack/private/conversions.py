"""transformers' conversions between a checkpoint's tensors and a model's. Its loader has no public way in by parts."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class Conversion:
    """Stored tensors that load together, such as the experts of a layer. Most are one tensor, at most renamed."""

    name: str  # in the model; the first, if they become several
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)  # for each stored name, the one that it matched


class Conversions:
    """How one model's class reads a checkpoint."""

    def __init__(self, model: Any) -> None:
        self._model, self._tensors = model, dict.fromkeys(model.state_dict(), True)
        self._all = get_model_conversion_mapping(model)
        self._renamings = [one for one in self._all if isinstance(one, WeightRenaming)]
        self._converters = [one for one in self._all if isinstance(one, WeightConverter)]

    def renamed(self, name: str) -> str:
        """Return today's spelling of a name, with nothing fused or split."""
        return rename_source_key(name, self._renamings, [], self._model.base_model_prefix, self._tensors)[0]

    def of(self, stored: Iterable[str]) -> list[Conversion]:
        """Group a checkpoint's names as the loader does. Those that it passes over are in no group."""
        prefix, found = self._model.base_model_prefix, dict[str, Conversion]()
        converters = {pattern: one for one in self._converters for pattern in one.source_patterns}
        for name in sorted(stored, key=dot_natural_key):
            own, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._tensors)
            if own not in self._tensors and name in self._tensors:
                own, pattern = name, None
            if own in self._tensors:
                found.setdefault(own, Conversion(own, converters.get(pattern))).patterns[name] = pattern
        return list(found.values())

    def load(self, conversion: Conversion, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        if conversion.converter is None:
            return {conversion.name: stored[next(iter(conversion.patterns))]}
        converter = deepcopy(conversion.converter)
        for name, pattern in conversion.patterns.items():
            converter.add_tensor(conversion.name, name, pattern, stored.pop(name))
        loaded = converter.convert(conversion.name, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in loaded.items()}

    def store(self, conversion: Conversion, loaded: dict[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of ``load``. A name that cannot be traced back is left as transformers would save it."""
        if conversion.converter is None:
            return dict.fromkeys(conversion.patterns, loaded[conversion.name])
        names = {self._bare(self.renamed(name)): name for name in conversion.patterns}
        stored = self._reverted(loaded, [conversion.converter])
        return {names.get(self._bare(name), name): tensor for name, tensor in stored.items()}

    def store_new(self, loaded: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name tensors that the checkpoint lacks in the way of those that it has."""
        return self._reverted(loaded, [one for one in self._all if one.was_used()])

    def _reverted(self, loaded: dict[str, Tensor], conversions: list[Any]) -> dict[str, Tensor]:
        with patch.object(self._model, "_weight_conversions", conversions, create=True):
            return revert_weight_conversion(self._model, loaded)

    def _bare(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")

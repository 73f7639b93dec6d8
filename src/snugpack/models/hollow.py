"""An adapter on a model whose weights stay on disk, so that each layer can be merged alone."""

from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.errors import SnugpackError
from snugpack.models.adapter_files import adapter_config
from snugpack.models.adapters import adapter_class, load_adapter
from snugpack.models.base_weights import BaseWeights
from snugpack.models.config import load_config, load_vocabulary
from snugpack.models.loading import empty_model
from snugpack.models.source import given_name
from snugpack.settings.model import Model

_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # others, such as PiSSA, change the base as they load


def outline(settings: Model) -> Any:
    """Return an adapter's base on the meta device, with the adapter's vocabulary and classes."""
    config = load_config(settings)
    size = load_vocabulary(settings, config)
    with torch.device("meta"):
        model = empty_model(settings, deepcopy(config), adapter_class(settings), torch.float32)
        if size != config.get_text_config().vocab_size:
            model.resize_token_embeddings(size, mean_resizing=False)
    return model


class HollowModel:
    """Each stored tensor has a placeholder: a single zero, seen in the tensor's shape.

    PEFT adapts that as it would the real model. ``merged`` then copies one adapted layer, with real values in the
    placeholders' stead, and has PEFT merge the copy.
    """

    def __init__(self, settings: Model) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        self.model, self._name = outline(settings), settings.name
        self.base = BaseWeights(settings, self.model)
        self._tensors = _put_placeholders(self.model)
        self._names: defaultdict[Tensor, list[str]] = defaultdict(list)  # more than one, if it is tied
        for name, tensor in self._tensors.items():
            self._names[tensor].append(name)
        config = adapter_config(Path(given_name(settings)))
        if config.get("layer_replication"):
            raise SnugpackError(f"{settings.name} repeats layers of its base, and PEFT cannot merge those.")
        self._filled: set[Tensor] = set()  # the placeholders that have been given values
        if config.get("peft_type") != "LORA" or config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            self._fill_all()
        self._adapt(settings)
        self._layers: dict[str, nn.Module] = {}
        for name, layer in self.model.named_modules():
            if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper) and self._layer_of(name) is None:
                self._layers[name] = layer

    def touched(self) -> list[str]:
        """Return the names of the tensors that the adapter may change."""
        return [name for name, tensor in self._tensors.items() if self._layer_of(name) or tensor in self._filled]

    def tied(self) -> list[list[str]]:
        return [names for names in self._names.values() if len(names) > 1]

    def lacking(self) -> list[str]:
        """Return the weights that neither the base nor the adapter holds."""
        weights = (name for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter))
        return [name for name in weights if not self._source(name) and not self._is_replaced(name)]

    def stored(self, name: str) -> Tensor | None:
        """Return the base's value."""
        source = self._source(name)
        return self.base.read(source) if source else None

    @torch.no_grad()
    def merged(self, name: str) -> Tensor:
        """Return a tensor of the merged model, in float32. Tied ones are merged apart."""
        place = self._layer_of(name)
        if place is None:
            return self._value(name)
        layer, copies = self._layers[place], dict[int, Any]()
        if not hasattr(layer, "modules_to_save"):
            for own, tensor in self._tensors.items():
                if own.startswith(f"{place}.") and tensor not in self._filled:
                    copies[id(tensor)] = _like(tensor, self._value(own))
        try:
            plain = _merge(deepcopy(layer, copies))
        except (ValueError, NotImplementedError, RuntimeError) as error:
            raise SnugpackError(f"{self._name} cannot be merged: {error}") from None
        return plain.state_dict()[name.removeprefix(f"{place}.")]

    def _adapt(self, settings: Model) -> None:
        def make_room(module: nn.Module, loading: dict[str, Tensor], prefix: str, *_: Any) -> None:
            for name, tensor in module.state_dict(keep_vars=True).items():
                if "." not in name and prefix + name in loading:
                    tensor.data = tensor.data.contiguous()
                    self._filled.add(tensor)

        for module in self.model.modules():
            module.register_load_state_dict_pre_hook(make_room)
        if load_adapter(self.model, settings, trainable=False).active_peft_config.is_prompt_learning:
            raise SnugpackError(f"{settings.name} holds virtual tokens, which cannot be merged into weights.")

    def _fill_all(self) -> None:
        for tensor, names in self._names.items():
            if self._source(names[0]):
                tensor.data = self._value(names[0])
                self._filled.add(tensor)

    def _value(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        stored = None if tensor in self._filled else self.stored(name)
        return tensor.detach() if stored is None else stored

    def _source(self, name: str) -> str | None:
        """Of tied tensors, most checkpoints store only one."""
        return next((own for own in (name, *self._names[self._tensors[name]]) if own in self.base), None)

    def _is_replaced(self, name: str) -> bool:
        layer = self._layers.get(self._layer_of(name) or "")
        return self._tensors[name] in self._filled or hasattr(layer, "modules_to_save")

    def _layer_of(self, name: str) -> str | None:
        """Return the name of the adapted layer that holds this tensor or module."""
        while "." in name:
            name = name.rpartition(".")[0]
            if name in self._layers:
                return name
        return None


def _put_placeholders(model: nn.Module) -> dict[str, Tensor]:
    placeholders: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False), module.named_buffers(recurse=False)
        for name, tensor in [*own[0], *own[1]]:
            if tensor.is_meta:
                if tensor not in placeholders:
                    placeholders[tensor] = _like(tensor, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
                setattr(module, name, placeholders[tensor])
    return {name: one for name, one in model.state_dict(keep_vars=True).items() if isinstance(one, Tensor)}


def _like(tensor: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value


def _merge(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()

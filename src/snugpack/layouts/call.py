"""A backbone's arguments for a padded batch, read once."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from snugpack.attach.dropout import has_dropout
from snugpack.attach.walk import weights_of
from snugpack.attention.rule import Unpackable
from snugpack.devices import to_host
from snugpack.plan.copies import copy_numbers
from snugpack.plan.sample import IGNORE, KEY, TYPES, TokenPath
from snugpack.private.torch import tree_leaves
from snugpack.vision.call import CallPictures
from snugpack.vision.inputs import PICTURE_INPUTS
from snugpack.vision.tower import Vision

_CACHES = ("cache", "past_key_values", "cache_params", "mems", "state")
_COLUMNS = ("position_ids", *TYPES)
_LABELS = ("labels", "shift_labels")
_FOR_THE_LOSS = (*_LABELS, "num_items_in_batch")


def uses_cache(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("use_cache")) or any(arguments.get(name) is not None for name in _CACHES)


class PaddedCall:
    """Arrays are ``[rows, width]`` on the CPU. ``options`` are the arguments that do not depend on the rows."""

    def __init__(
        self,
        backbone: PreTrainedModel,
        arguments: Mapping[str, Any],
        *,
        merge_pictures: bool = True,
        labelled: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """The labels of the ``labelled`` inputs are read with the call's own tensors, in one wait for the device."""
        config = backbone.config
        given = {name: value for name, value in arguments.items() if value is not None and name not in _FOR_THE_LOSS}
        self.backbone, self.arguments = backbone, arguments
        self.config, self.cache_unsaid = config, "use_cache" not in given
        self.return_dict = given.pop("return_dict", getattr(config, "return_dict", True))
        self.input_ids: Tensor | None = given.pop("input_ids", None)
        self.embeddings: Tensor | None = given.pop("inputs_embeds", None)
        batch = self.embeddings if self.input_ids is None else self.input_ids
        if batch is None or batch.ndim != 2 + (self.embeddings is not None):
            raise Unpackable("a call does not hold one batch of rows")
        self.device, shape = batch.device, tuple(batch.shape[:2])
        wanted = [self.input_ids, *map(given.get, ("attention_mask", *_COLUMNS))]
        wanted += [inputs.get(name) for inputs in labelled for name in _LABELS]
        tensors = [one for one in wanted if isinstance(one, Tensor) and one.ndim == 2 and not one.requires_grad]
        self._on_host = dict(zip(tensors, to_host(tensors), strict=True))
        self.tokens = (
            np.zeros(shape, dtype=np.int64) if self.input_ids is None else self._array(batch, "input_ids", shape)
        )
        mask = given.pop("attention_mask", None)
        self.has_mask = mask is not None
        values = np.ones(shape, dtype=bool) if mask is None else self._array(mask, "attention_mask", shape)
        self.mask = values != 0
        if (values != self.mask).any():
            raise Unpackable("attention_mask holds more than zeros and ones")
        if not self.mask.any():
            raise Unpackable("a call holds nothing but padding")
        self.columns = {name: self._array(given.pop(name), name, shape) for name in _COLUMNS if name in given}
        kept = given.pop("logits_to_keep", 0)
        if isinstance(kept, Tensor) or kept:
            raise Unpackable("its backbone keeps only some positions, by logits_to_keep")
        if given.get("output_attentions", getattr(config, "output_attentions", False)):
            raise Unpackable("output_attentions asks for every row's attention weights")
        for name in PICTURE_INPUTS if "pixel_values" in given else ():
            given.pop(name, None)
        for name, value in given.items():
            if not all(isinstance(leaf, int | float | str) for leaf in tree_leaves(value)):
                raise Unpackable(f"its calls have the argument {name}")
        self.options = given
        self._check_positions()
        self.pictures = None
        if arguments.get("pixel_values") is not None:
            rows = [tokens[real] for tokens, real in zip(self.tokens, self.mask, strict=True)]
            copies = copy_numbers(rows) if self.has_dropout else [0] * len(rows)
            self.pictures = CallPictures(arguments, self.tokens, self.mask, config, merge=merge_pictures, copies=copies)

    @property
    def real_tokens(self) -> int:
        return int(self.mask.sum())

    @property
    def has_padding(self) -> bool:
        return not self.mask.all()

    @property
    def right_padded(self) -> bool:
        return not (self.mask[:, 1:] > self.mask[:, :-1]).any()

    @property
    def has_holes(self) -> bool:
        """Whether some row has padding between two of its real tokens."""
        return bool((self.ends - self.mask.argmax(-1) != self.mask.sum(-1)).any())

    @property
    def ends(self) -> np.ndarray:
        """For each row, the cell after its last real token."""
        return (self.mask * np.arange(1, self.mask.shape[1] + 1)).max(-1)

    @cached_property
    def has_dropout(self) -> bool:
        return has_dropout(self.backbone)

    @property
    def is_noisy(self) -> bool:
        """Whether NEFTune adds noise to the embeddings."""
        embeddings = self.backbone.get_input_embeddings()
        return self.embeddings is None and embeddings.training and hasattr(embeddings, "neftune_noise_alpha")

    @property
    def can_merge(self) -> bool:
        """Whether equal ids stand for equal embeddings."""
        return self.embeddings is None and not self.is_noisy

    def paths(self, columns: Mapping[str, np.ndarray], kept: np.ndarray) -> list[TokenPath]:
        """Return a path of the ``kept`` cells for each row that has some. Tokens that may not merge get a key."""
        if not self.can_merge:
            columns = {**columns, KEY: np.arange(kept.size).reshape(kept.shape)}
        paths = []
        for row in np.flatnonzero(kept.any(-1)):
            own = {name: values[row] for name, values in columns.items()}
            pictures = self.pictures.rows[row] if self.pictures else ()
            paths.append(TokenPath(self.tokens[row], columns=own, pictures=pictures).take(kept[row]))
        return paths

    def encode_pictures(self) -> None:
        """Run the tower, and put its features in the place of the pixels among the arguments."""
        if self.pictures is not None:
            self.arguments = self.pictures.encode(Vision(self.backbone))

    @cached_property
    def has_gradient(self) -> bool:
        given = self.embeddings is not None and self.embeddings.requires_grad
        return given or any(parameter.requires_grad for parameter in weights_of(self.backbone))

    @property
    def returns_more(self) -> bool:
        """Whether the call asks for the outputs of inner layers."""
        asked = {**vars(self.config), **self.options}
        return any(value for name, value in asked.items() if name.startswith("output_"))

    def would_cache(self) -> bool:
        """Whether the stock call would return a cache without being asked to."""
        backbone = self.backbone
        checkpoints = (
            getattr(backbone, "gradient_checkpointing", False) and backbone.training and torch.is_grad_enabled()
        )
        return self.cache_unsaid and getattr(self.config.get_text_config(), "use_cache", False) and not checkpoints

    def labels_read_padding(self, inputs: Mapping[str, Any], *, shift: bool) -> bool:
        name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
        labels = inputs.get(name)
        if not self.has_padding or not isinstance(labels, Tensor) or labels.shape != self.mask.shape:
            return False
        if labels.is_floating_point():
            return False
        supervised = self._on_host.get(labels, labels).cpu().numpy() != IGNORE
        read = np.pad(supervised[:, 1:], [(0, 0), (0, 1)]) if shift and name == "labels" else supervised
        return bool((read & ~self.mask).any())

    def pools_padding(self) -> bool:
        """A causal classifier reads each row's last token that is not the pad token."""
        other = self.tokens != getattr(self.config.get_text_config(), "pad_token_id", None)
        last = (np.arange(other.shape[1]) * (other | (self.embeddings is not None))).argmax(-1)
        return not self.mask[np.arange(len(last)), last].all()

    def _array(self, value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not isinstance(value, Tensor) or tuple(value.shape) not in (shape, (1, shape[1])) or value.requires_grad:
            raise Unpackable(f"{name} is not one number for each token")
        own = self._on_host[value]
        return np.broadcast_to((own.float() if own.is_floating_point() else own).numpy(), shape)

    def _check_positions(self) -> None:
        """transformers takes positions that start again, or without a mask that jump, to mean several samples."""
        if "position_ids" in self.columns:
            for positions, real in zip(self.columns["position_ids"], self.mask, strict=True):
                steps = np.diff(positions[real])
                if (steps < 1).any() or (not self.has_mask and (steps > 1).any()):
                    raise Unpackable("its rows already hold several samples each, by their position_ids")

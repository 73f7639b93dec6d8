"""What every layout does: cost a pass, build it, put it to the model, and give a padded call its output back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from snugpack.attach.attachment import Attachment, attached
from snugpack.attach.model import device_of
from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.layouts.call import PaddedCall
from snugpack.plan.batches import Batch
from snugpack.plan.cuts import Cut
from snugpack.plan.planner import Pass
from snugpack.plan.sample import COPY, KEY, PADDING, POSITION, TokenPath
from snugpack.plan.worst import unrelated_paths
from snugpack.settings.packing import Mode
from snugpack.vision.passes import PicturePasses


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    name: ClassVar[str]
    packs: ClassVar[bool] = True  # whether it leaves out padding, and can share prefixes

    # What the probe has found.
    causal: bool = True
    obstacle: str | None = None  # why the model cannot have a better layout
    obstacle_kind: type[Unpackable] = Unpackable
    # A multimodal model's token types mark pictures. For each kind: whether zeros are the same as leaving it out.
    picture_marks: Mapping[str, bool] = field(default_factory=dict)

    # What the planner sets for a run.
    mode: Mode = "auto"
    device: str = "cpu"
    every_token: bool = False  # the loss counts each token of each sample, so none is merged or left out
    pictures: PicturePasses | None = None
    call: PaddedCall | None = None  # under ``packed``, the call whose rows the passes hold

    @property
    def shares(self) -> bool:
        return self.mode in ("auto", "tree") and self.causal and not self.every_token

    def set_like(self, other: "Layout") -> Self:
        """Return this layout with the marks of another, and with what the run has set there."""
        names = ("picture_marks", "mode", "device", "every_token")
        return replace(self, **{name: getattr(other, name) for name in names})

    # Planning.

    @abstractmethod
    def cost(self, paths: Sequence[TokenPath]) -> int:
        """Return what one pass of these paths takes of the budget."""

    @abstractmethod
    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        """Cut non-empty paths into passes."""

    @abstractmethod
    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        """Cut into passes without parting a sample's paths."""

    @abstractmethod
    def build(self, paths: Sequence[TokenPath], share: bool) -> Batch: ...

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        """Return the path lengths of the pass of about ``size`` tokens that needs most memory.

        Paths that are shorter than ``longest`` are taken if they fill the pass much better.
        """
        rows = max(1, size // longest)
        return [longest] * rows if rows * longest >= 0.9 * size else [size // (rows + 1)] * (rows + 1)

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        return unrelated_paths(self.worst_lengths(size, longest), vocabulary, self.causal)

    # Putting a pass to the model.

    def inputs(self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath]) -> dict[str, Any]:
        """Return the model's keyword arguments for a pass. The call needs ``attached`` around it."""
        if self.call is not None:
            return self._call_inputs(self.call, batch, paths)
        if not any(path.pictures for path in paths):
            return self.token_inputs(batch, device_of(model))
        assert self.pictures is not None, "the planner was given no processor"
        tokens = self.beside_pictures(paths).token_inputs(batch, device_of(model))
        return tokens | self.pictures.inputs(model, batch, paths)

    def token_inputs(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        self.check_marks(batch.columns)
        unread = (KEY, POSITION, COPY, PADDING, *self.picture_marks)
        arrays = {name: values for name, values in self._arrays(batch).items() if name not in unread}
        options = {"return_dict": True, "use_cache": False} if self.causal else {"return_dict": True}
        return {name: to_device(values, device) for name, values in arrays.items()} | options

    def attached(
        self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath], *, backward_later: bool = False
    ) -> AbstractContextManager[None]:
        attachment = self.attachment(batch)
        if self.pictures is None:
            return attached(model, attachment, backward_later=backward_later)
        return self.pictures.attached(model, attachment, batch, paths, backward_later)

    def attachment(self, batch: Any) -> Attachment:
        return lambda module: nullcontext()

    def check_marks(self, columns: Mapping[str, np.ndarray]) -> None:
        for name, neutral in self.picture_marks.items():
            if name in columns and (not neutral or columns[name].any()):
                raise Unpackable(f"its {name} change what each token sees")

    def beside_pictures(self, paths: Sequence[TokenPath]) -> Self:
        """Return the layout for a pass with pictures, whose token types go to the model."""
        for path in paths:
            if not path.pictures:
                self.check_marks(path.columns)
        return replace(self, picture_marks={})

    @abstractmethod
    def _arrays(self, batch: Any) -> dict[str, np.ndarray]: ...

    # Serving a padded call. A layout that does not pack serves none.

    def for_call(self, call: PaddedCall) -> tuple["Layout", list[TokenPath]]:
        """Return the layout that serves this call, and a path for each of its rows that has a token."""
        raise Unpackable(self.obstacle)

    def least_saving(self) -> float:
        """Return the share of a call's tokens that has to be saved to pay for the layout's own cost."""
        return 0.05 if self.device == "cpu" else 0.12

    def padded_output(self, passes: Sequence[Pass], outputs: Sequence[Any]) -> Any:
        """Return what the stock call would, from the model's output for each pass."""
        raise NotImplementedError

    def _call_inputs(self, call: PaddedCall, batch: Any, paths: Sequence[TokenPath]) -> dict[str, Any]:
        raise NotImplementedError

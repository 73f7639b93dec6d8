"""How a pass is laid out for a model. A layout costs a pass, builds it, and attaches to the model to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from snugpack.attach.model import OWN_CALL, replaced, setting
from snugpack.attention.rule import Unpackable
from snugpack.devices import to_device
from snugpack.plan.batches import Batch, Padded, build_padded
from snugpack.plan.cuts import Cut, cut_padded
from snugpack.plan.sample import KEY, POSITION, TokenPath
from snugpack.plan.worst import unrelated_paths
from snugpack.settings.packing import Mode

Attachment = Callable[[nn.Module], AbstractContextManager[object]]
"""Makes a model, or any one of its layers, compute a certain batch."""

# Where transformers' layers and PyTorch's CheckpointWrapper keep the function that checkpoints them.
_CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """The probe finds a model's layout. ``mode``, ``device`` and ``every_token`` are then set for the run."""

    name: ClassVar[str]
    packs: ClassVar[bool] = True  # whether it leaves out padding, and can share prefixes

    causal: bool = True
    obstacle: str | None = None  # why the model cannot have a better layout
    obstacle_kind: type[Unpackable] = Unpackable
    # A multimodal model's token types mark pictures. For each kind: whether zeros are the same as leaving it out.
    picture_marks: Mapping[str, bool] = field(default_factory=dict)
    mode: Mode = "auto"
    device: str = "cpu"
    every_token: bool = False  # the loss counts each token of each sample, so none is merged or left out

    @property
    def shares(self) -> bool:
        return self.mode in ("auto", "tree") and self.causal and not self.every_token

    @abstractmethod
    def cost(self, paths: Sequence[TokenPath]) -> int:
        """What one pass of these paths takes of the budget."""

    @abstractmethod
    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        """Cut non-empty paths into passes."""

    @abstractmethod
    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        """Cut into passes without parting a sample's paths."""

    @abstractmethod
    def build(self, paths: Sequence[TokenPath], share: bool) -> Batch: ...

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        """Of the paths in the pass of about ``size`` that takes most memory. Shorter ones may fill it much better."""
        rows = max(1, size // longest)
        return [longest] * rows if rows * longest >= 0.9 * size else [size // (rows + 1)] * (rows + 1)

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        return unrelated_paths(self.worst_lengths(size, longest), vocabulary, self.causal)

    def inputs(self, batch: Any, device: torch.device) -> dict[str, Any]:
        """The model's keyword arguments for a batch. The call needs ``attached`` around it."""
        self.check_marks(batch.columns)
        unread = (KEY, POSITION, *self.picture_marks)
        arrays = {name: values for name, values in self._arrays(batch).items() if name not in unread}
        options = {"return_dict": True, "use_cache": False} if self.causal else {"return_dict": True}
        return {name: to_device(values, device) for name, values in arrays.items()} | options

    def check_marks(self, columns: Mapping[str, np.ndarray]) -> None:
        for name, neutral in self.picture_marks.items():
            if name in columns and (not neutral or columns[name].any()):
                raise Unpackable(f"its {name} change what each token sees")

    def beside_pictures(self, paths: Sequence[TokenPath]) -> Self:
        """The layout for a pass with pictures, whose token types go to the model."""
        for path in (path for path in paths if not path.pictures):
            self.check_marks(path.columns)
        return replace(self, picture_marks={})

    @abstractmethod
    def _arrays(self, batch: Any) -> dict[str, np.ndarray]: ...

    def attachment(self, batch: Any) -> Attachment:
        return lambda module: nullcontext()

    def attached(self, model: nn.Module, batch: Batch, *, backward_later: bool = False) -> AbstractContextManager[None]:
        return attached(model, self.attachment(batch), backward_later=backward_later)


@contextmanager
def attached(model: nn.Module, attachment: Attachment, *, backward_later: bool = False) -> Iterator[None]:
    """With ``backward_later``, a checkpointed layer attaches itself again when it is recomputed after the block."""
    with ExitStack() as stack:
        for module in model.modules() if backward_later and torch.is_grad_enabled() else ():
            for name in _CHECKPOINTS:
                if callable(checkpoint := vars(module).get(name)):
                    bound = partial(_checkpoint, checkpoint, partial(attachment, module))
                    stack.enter_context(replaced(module, name, bound))
        stack.enter_context(setting(OWN_CALL, True))
        stack.enter_context(attachment(model))
        yield


def checkpoint_functions(model: nn.Module) -> list[Callable[..., Any]]:
    """Those of the layers that are checkpointed at the moment."""
    training = (layer for layer in model.modules() if layer.training)
    used = (vars(layer) for layer in training if getattr(layer, "gradient_checkpointing", True))
    return [own[name] for own in used for name in _CHECKPOINTS if callable(own.get(name))]


def _checkpoint(checkpoint: Callable, attach: Callable, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    def bound(*args: Any, **kwargs: Any) -> Any:
        with attach():
            return function(*args, **kwargs)

    return checkpoint(bound, *args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class PaddedLayout(Layout):
    """The stock model on padded rows: sorted by length, or under ``mode=off`` in the stock trainer's micro-batches."""

    name: ClassVar[str] = "padded"
    packs: ClassVar[bool] = False

    pad_id: int = 0

    @property
    def shares(self) -> bool:
        return False

    def cost(self, paths: Sequence[TokenPath]) -> int:
        return len(paths) * max(map(len, paths))

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        return cut_padded(paths, budget, rows=(micro_batch or len(paths)) if self.mode == "off" else None)

    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        longest, rows = [max(paths, key=len) for paths in samples], max(map(len, samples), default=1)
        return [cut.members for cut in PaddedLayout.cut(self, longest, budget // rows, micro_batch)]

    def build(self, paths: Sequence[TokenPath], share: bool) -> Padded:
        return build_padded(paths, self.pad_id)

    def _arrays(self, batch: Padded) -> dict[str, np.ndarray]:
        mask = np.arange(batch.tokens.shape[1]) < batch.lengths[:, None]
        return {"input_ids": batch.tokens, "attention_mask": mask.astype(np.int64), **batch.columns}


@dataclass(frozen=True, kw_only=True)
class SingleLayout(PaddedLayout):
    """Each path in a pass of its own, for a model whose tokens depend on what follows them, padding included."""

    name: ClassVar[str] = "single"

    def cost(self, paths: Sequence[TokenPath]) -> int:
        return sum(map(len, paths)) + (1 << 40) * (len(paths) > 1)  # no budget holds two

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        return [Cut([index], len(path)) for index, path in enumerate(paths)]

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        return [longest]

"""``snugpack.packed``: find the models, wrap their backbones, and put everything back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from snugpack.attach.hub_kernels import try_hub_kernels
from snugpack.calls.backbone import PackedBackbone
from snugpack.calls.savings import Savings
from snugpack.errors import SnugpackError
from snugpack.notices import logger, notice_scope, say_once
from snugpack.settings.packing import Packing

_DEFAULT = Packing()


@contextmanager
def packed(model_or_trainer: Any, packing: Packing | None = None) -> Iterator[Savings]:
    """Within the block, a model computes no padding and each shared prefix once, and returns what it always did.

    A padded batch goes in and padded hidden states come out, so heads, losses and trainers stay as they are. A call
    that cannot be served exactly takes the stock path, and says why once. Values at padding are finite, but not the
    stock ones; if a gradient reaches one, backward stops with an error.

    Args:
        model_or_trainer: A transformers model in any wrapper, or an object that holds some as attributes, as a trainer
            holds its policy, reference, teacher and reward models.
        packing: Its ``mode`` and ``budget`` apply. The order and weighting of samples stay the caller's.
    """
    packing = packing or _DEFAULT
    for name in "order", "weighting":
        if getattr(packing, name) != getattr(_DEFAULT, name):
            raise SnugpackError(f"snugpack.packed sees one call at a time, so it cannot apply packing.{name}.")
    if not _models(model_or_trainer):
        raise SnugpackError(f"{type(model_or_trainer).__name__} is not a transformers model, and holds none.")
    savings, backbones = Savings(), dict[nn.Module, PackedBackbone]()
    with notice_scope() as said, ExitStack() as stack:
        is_trainer = isinstance(model_or_trainer, transformers.Trainer)
        for model in _models(model_or_trainer):
            try_hub_kernels(model, model_or_trainer.args.device if is_trainer else None)

        def wrap() -> None:
            for model in (model for model in _models(model_or_trainer) if model not in backbones):
                backbones[model] = PackedBackbone(model, packing, savings, said)
                stack.enter_context(backbones[model].wrapped())

        obstacle = _obstacle(model_or_trainer)
        if obstacle:
            say_once(f"snugpack.packed takes the stock path: {obstacle}.")
        elif packing.mode != "off":
            wrap()
            if is_trainer:
                stack.enter_context(_following(model_or_trainer, backbones, wrap))
        try:
            yield savings
        finally:
            logger.warning(savings.report())  # the level that Python shows without any set-up


def _models(holder: Any) -> list[PreTrainedModel]:
    """Return the outermost transformers models in a module, or among an object's attributes, lists and mappings."""

    def inside(value: Any, depth: int) -> Iterator[PreTrainedModel]:
        if isinstance(value, PreTrainedModel):
            yield value
        elif isinstance(value, nn.Module):
            yield from (model for child in value.children() for model in inside(child, 0))
        elif depth and type(value) in (list, tuple, dict):
            items = value.values() if isinstance(value, dict) else value
            yield from (model for item in items for model in inside(item, depth - 1))

    held = holder if isinstance(holder, nn.Module | list | tuple | dict) else dict(getattr(holder, "__dict__", {}))
    return list(dict.fromkeys(inside(held, 2)))


def _obstacle(holder: Any) -> str | None:
    if isinstance(holder, nn.DataParallel) or getattr(getattr(holder, "args", None), "n_gpu", 0) > 1:
        return "DataParallel copies the model for each call. Start one process for each GPU with torchrun"
    if isinstance(holder, transformers.Trainer) and holder.get_cp_size() * holder.get_sp_size() > 1:
        return "context and sequence parallelism split each row between processes"
    return None


@contextmanager
def _following(
    trainer: transformers.Trainer, backbones: Mapping[nn.Module, PackedBackbone], wrap: Callable[[], None]
) -> Iterator[None]:
    """Show the backbones the labels, which a trainer may keep from its model; and find what ``model_init`` makes."""
    compute_loss, own = trainer.compute_loss, vars(trainer).get("compute_loss")

    @wraps(compute_loss)
    def noting_labels(*args: Any, **kwargs: Any) -> Any:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        with ExitStack() as stack:
            for backbone in backbones.values():
                stack.enter_context(backbone.expecting(inputs if isinstance(inputs, Mapping) else {}))
            return compute_loss(*args, **kwargs)

    class Rewrap(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            wrap()

    trainer.compute_loss = noting_labels
    callback = Rewrap()
    trainer.add_callback(callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)
        del trainer.compute_loss
        if own is not None:
            trainer.compute_loss = own

"""What neither whole steps nor padded micro-batches can give a trainer. Each is refused by name."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import transformers

from snugpack.attention.group import check_group_size
from snugpack.data.parser import MASKS
from snugpack.errors import SnugpackError
from snugpack.notices import say_once

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer

_USE_TRL = "Use snugpack.trl.SFTTrainer, which prepares the data as TRL does."


def refuse_inexact(trainer: transformers.Trainer) -> None:
    problems = list(_inexact(trainer))
    if problems:
        option, reason = problems[0]
        raise SnugpackError(f"{option} cannot be used with snugpack: {reason}. Remove it, or use transformers.Trainer.")


def check_options(trainer: "Trainer", padding_reasons: list[str]) -> None:
    """Refuse what neither whole steps nor padded micro-batches can give."""
    if padding_reasons and not trainer.planner.loss.is_stock:
        raise SnugpackError(f"{padding_reasons[0]}, which this task does not make. Remove it.")
    check_group_size(trainer.packing.sequence_parallel, trainer.args.world_size)
    for name in "order", "weighting", "sequence_parallel":
        value = getattr(trainer.packing, name)
        if padding_reasons and value not in (None, "trainer", "token", 1):
            raise SnugpackError(f"{padding_reasons[0]}, so packing.{name}={value} cannot apply. Remove one of the two.")
    if not trainer.prepares_data:
        _refuse_trl_options(trainer.args, trainer.train_dataset, has_collator=trainer.feed.has_users_collator)


def _refuse_trl_options(args: Any, dataset: Any, *, has_collator: bool) -> None:
    """A ``SFTConfig`` has options that only TRL's trainer reads."""
    first = dataset[0] if isinstance(dataset, list) and dataset else None
    columns = first if isinstance(first, Mapping) else getattr(dataset, "column_names", None) or ()
    options = {
        "loss_type": getattr(args, "loss_type", "nll") not in ("nll", "chunked_nll", None),
        "packing": getattr(args, "packing", False),
        "shuffle_dataset": getattr(args, "shuffle_dataset", False),
        "completion_only_loss": getattr(args, "completion_only_loss", None) is False and "completion_mask" in columns,
        "assistant_only_loss": getattr(args, "assistant_only_loss", False) and not {"labels", *MASKS} & {*columns},
        "router_aux_loss_coef": getattr(args, "router_aux_loss_coef", None) is not None,
    }
    name = next((name for name, used in options.items() if used), None)
    if name:
        raise SnugpackError(
            f"snugpack.Trainer does not read {type(args).__name__}'s {name}={getattr(args, name)}. {_USE_TRL}"
        )
    for name in (name for name in MASKS if name in columns and has_collator and args.remove_unused_columns):
        say_once(f"Your data_collator makes the labels, and as under transformers.Trainer it is not shown {name}.")


def refuse_over_max_length(args: Any, length: int, where: str) -> None:
    limit = getattr(args, "max_length", None)
    if limit is not None and length > limit:
        raise SnugpackError(
            f"{where}: {length:,} tokens, over {type(args).__name__}'s max_length={limit}, which snugpack.Trainer does "
            f"not cut to. Set it to None to train whole rows. To cut them: {_USE_TRL}"
        )


def _inexact(trainer: transformers.Trainer) -> Iterator[tuple[str, str]]:
    args = trainer.args
    optimiser = getattr(args.optim, "value", args.optim)
    if "lomo" in optimiser or "layerwise" in optimiser:
        yield f"optim={optimiser}", "it updates weights during backward, which would be once for each pass"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "it changes the step, and the budget already keeps memory in bounds"
    if args.world_size > 1 and not args.average_tokens_across_devices:
        yield (
            "average_tokens_across_devices=False",
            "a step's samples are dealt anew, so no process has a mean of its own",
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        yield "parallelism_config", "it serves DDP, FSDP, DeepSpeed ZeRO and its own Packing(sequence_parallel=N)"
    if trainer.accelerator.dataloader_config.dispatch_batches:
        yield "accelerator_config.dispatch_batches", "it joins padded batches, and there are none"

"""What a trainer has been asked to do that passes cannot: it then runs under ``packed``, or is refused by name."""

from collections.abc import Collection, Iterator, Mapping
from inspect import signature, unwrap
from typing import Any

import transformers
from torch import nn

from snugpack.attach.model import called_model
from snugpack.data.samples import MASKS
from snugpack.errors import SnugpackError
from snugpack.notices import say_once

_USE_TRL = "Use snugpack.trl.SFTTrainer, which prepares the data as TRL does."


def refuse_inexact(trainer: transformers.Trainer) -> None:
    for option, reason in _inexact(trainer):
        raise SnugpackError(f"{option} cannot be used with snugpack: {reason}. Remove it, or use transformers.Trainer.")


def needs_padded_batches(trainer: transformers.Trainer, reproduced: Collection[type]) -> list[str]:
    """The options that work on a padded micro-batch. Passes do what the ``reproduced`` classes do."""
    args = trainer.args
    options = {
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha is not None,
        "Your compute_loss": overrides(trainer, "compute_loss", reproduced),
    }
    return [f"{option} needs padded micro-batches" for option, used in options.items() if used]


def takes_passes(model: nn.Module) -> bool:
    """False for a wrapper of the user's own whose ``forward`` takes only the columns of a padded batch."""
    wrapper = called_model(model)
    parameters = signature(wrapper.forward).parameters.values()
    return hasattr(wrapper, "config") or any(one.kind == one.VAR_KEYWORD for one in parameters)


def changes_batches(trainer: transformers.Trainer, reproduced: Collection[type]) -> bool:
    return any(overrides(trainer, name, reproduced) for name in ("_prepare_inputs", "_prepare_input"))


def skipped_methods(trainer: transformers.Trainer, reproduced: Collection[type]) -> list[str]:
    """A subclass's methods that whole steps would not give their padded micro-batches."""
    methods = ("training_step", "_get_num_items_in_batch")
    return [f"Your {name} expects padded micro-batches" for name in methods if overrides(trainer, name, reproduced)]


def note_accumulation(trainer: transformers.Trainer, *, causal: bool) -> None:
    """The stock trainer divides by a step's tokens only in a language model that takes their count."""
    if trainer.args.gradient_accumulation_steps > 1 and not (causal and trainer.model_accepts_loss_kwargs):
        say_once(
            "For this model the stock Trainer's loss depends on gradient_accumulation_steps, as it sums or averages "
            "the micro-batches' means. snugpack computes each step as one batch; snugpack.packed keeps the stock loss."
        )


def overrides(trainer: transformers.Trainer, name: str, reproduced: Collection[type]) -> bool:
    if getattr(unwrap(getattr(trainer, name)), "__func__", None) is not getattr(type(trainer), name):
        return True  # set on the object
    kinds = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith("snugpack."))
    return any(name in vars(kind) for kind in kinds if kind not in reproduced)


def refuse_trl_options(args: Any, dataset: Any, *, has_collator: bool) -> None:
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
    for name in (name for name, used in options.items() if used):
        raise SnugpackError(
            f"snugpack.Trainer does not read {type(args).__name__}'s {name}={getattr(args, name)}. {_USE_TRL}"
        )
    for name in (name for name in MASKS if name in columns and has_collator and args.remove_unused_columns):
        say_once(f"Your data_collator makes the labels, and as under transformers.Trainer it is not shown {name}.")


def refuse_over_max_length(args: Any, length: int, where: str) -> None:
    if (limit := getattr(args, "max_length", None)) is not None and length > limit:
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
        yield "parallelism_config", "only data parallelism (DDP, FSDP, DeepSpeed ZeRO) is supported"
    if trainer.accelerator.dataloader_config.dispatch_batches:
        yield "accelerator_config.dispatch_batches", "it joins padded batches, and there are none"

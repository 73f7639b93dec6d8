"""What a trainer has been asked to do that passes cannot: it then runs under ``packed``, or is refused by name."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from inspect import signature, unwrap
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn

from snugpack.attach.model import called_model, stock_model
from snugpack.data.parser import MASKS
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss, say_differences
from snugpack.losses.choose import choose_loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.notices import say_once
from snugpack.private import trainer as private
from snugpack.runner import TokenPlanner
from snugpack.settings.packing import Packing
from snugpack.trainer.resuming import is_sharded

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer

_USE_TRL = "Use snugpack.trl.SFTTrainer, which prepares the data as TRL does."


def stock_loss(trainer: "Trainer") -> Loss | None:
    """Return the loss that the stock trainer would compute, or ``None`` if passes cannot compute it."""
    loss = choose_loss(trainer.model) if _takes_passes(trainer.model) else None
    if isinstance(loss, CrossEntropy):
        loss.counts_first_labels = trainer.model_accepts_loss_kwargs and not private.knows_labels_shift(trainer)
    return loss


def drop_in_planner(model: nn.Module, loss: Loss | None, packing: Packing) -> TokenPlanner:
    planner = TokenPlanner(loss or CrossEntropy(), packing)
    planner.read_inputs_of(model)
    return planner


def refuse_inexact(trainer: transformers.Trainer) -> None:
    problems = list(_inexact(trainer))
    if problems:
        option, reason = problems[0]
        raise SnugpackError(f"{option} cannot be used with snugpack: {reason}. Remove it, or use transformers.Trainer.")


def check_options(trainer: "Trainer", padding_reasons: list[str]) -> None:
    """Refuse what neither whole steps nor padded micro-batches can give."""
    if padding_reasons and not trainer.planner.loss.is_stock:
        raise SnugpackError(f"{padding_reasons[0]}, which this task does not make. Remove it.")
    for name in "order", "weighting":
        value = getattr(trainer.packing, name)
        if padding_reasons and value not in (None, "trainer", "token"):
            raise SnugpackError(f"{padding_reasons[0]}, so packing.{name}={value} cannot apply. Remove one of the two.")
    if not trainer.prepares_data:
        _refuse_trl_options(trainer.args, trainer.train_dataset, has_collator=trainer.feed.has_users_collator)


def settle_differences(trainer: "Trainer", model: nn.Module) -> str | None:
    """Return why the run has to keep its micro-batches, now that the model has been probed.

    An order, a weighting or a budget asks for whole steps, as does the budget in a checkpoint. Then this says how the
    run differs from the stock one instead.
    """
    planner, loss = trainer.planner, trainer.planner.loss
    differences = _skipped_methods(trainer)
    if not loss.is_stock:
        say_differences(differences)
        return None
    differences = loss.differences(model) + differences
    has_stock_result = trainer.is_drop_in
    if has_stock_result and isinstance(loss, CrossEntropy) and loss.head.own_loss == "unshifted":
        has_stock_result = trainer.feed.brings_labels()
        planner.parser = replace(planner.parser, shifts=not has_stock_result)
    if has_stock_result and _follows_micro_batches(trainer):
        differences.append(
            f"The stock loss of {type(stock_model(model)).__name__} sums or averages the micro-batches' means, and "
            "depends on gradient_accumulation_steps and on the number of processes"
        )
    reasons = (
        [*differences, "Your _prepare_inputs expects padded micro-batches"] if changes_batches(trainer) else differences
    )
    asks_for_whole_steps = trainer.budget is not None or trainer.packing != Packing(mode=trainer.packing.mode)
    if reasons and not asks_for_whole_steps:
        return reasons[0]
    say_differences(differences)
    return None


def _follows_micro_batches(trainer: "Trainer") -> bool:
    """The stock trainer divides by a step's tokens only in a language model that takes their count."""
    args, loss = trainer.args, trainer.planner.loss
    if not trainer.is_in_train or args.gradient_accumulation_steps * args.world_size == 1:
        return False
    takes_count = loss.causal and (trainer.prepares_data or loss.head.takes_count)
    return not (takes_count and trainer.model_accepts_loss_kwargs)


def may_cut_batches(trainer: "Trainer") -> bool:
    """Whether predictions may be made a few rows at a time. A subclass that sees them has to see them whole."""
    is_seen = changes_batches(trainer) or overrides(trainer, "prediction_step")
    is_plain = trainer.label_names == ["labels"] and not is_sharded(trainer)
    return trainer.planner.loss.is_stock and is_plain and not is_seen


def needs_padded_batches(trainer: "Trainer") -> list[str]:
    """Return the options that work on a padded micro-batch."""
    args = trainer.args
    options = {
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha is not None,
        "Your compute_loss": overrides(trainer, "compute_loss"),
    }
    return [f"{option} needs padded micro-batches" for option, used in options.items() if used]


def _takes_passes(model: nn.Module) -> bool:
    """This is false for a wrapper of the user's own whose ``forward`` takes only the columns of a padded batch."""
    wrapper = called_model(model)
    parameters = signature(wrapper.forward).parameters.values()
    return hasattr(wrapper, "config") or any(one.kind == one.VAR_KEYWORD for one in parameters)


def changes_batches(trainer: "Trainer") -> bool:
    return any(overrides(trainer, name) for name in private.PREPARING_METHODS)


def _skipped_methods(trainer: "Trainer") -> list[str]:
    """Return a subclass's methods that whole steps would not give their padded micro-batches."""
    methods = ("training_step", private.COUNTING_METHOD)
    return [f"Your {name} expects padded micro-batches" for name in methods if overrides(trainer, name)]


def overrides(trainer: "Trainer", name: str) -> bool:
    if getattr(unwrap(getattr(trainer, name)), "__func__", None) is not getattr(type(trainer), name):
        return True  # set on the object
    kinds = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith("snugpack."))
    return any(name in vars(kind) for kind in kinds if kind not in trainer.reproduced)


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
        yield "parallelism_config", "only data parallelism (DDP, FSDP, DeepSpeed ZeRO) is supported"
    if trainer.accelerator.dataloader_config.dispatch_batches:
        yield "accelerator_config.dispatch_batches", "it joins padded batches, and there are none"

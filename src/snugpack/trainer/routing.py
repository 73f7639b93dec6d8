"""Whether whole steps give what the stock trainer would. If not, a run keeps its micro-batches under ``packed``."""

from dataclasses import replace
from inspect import signature, unwrap
from typing import TYPE_CHECKING

from torch import nn

from snugpack.attach.model import called_model, stock_model
from snugpack.losses.base import Loss, say_differences
from snugpack.losses.choose import choose_loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.private import trainer as private
from snugpack.runner import TokenPlanner
from snugpack.settings.packing import Packing
from snugpack.trainer.resuming import is_sharded

if TYPE_CHECKING:
    from snugpack.trainer.loop import Trainer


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


def settle_shift(trainer: "Trainer") -> None:
    """Leave the user's labels unshifted for a model whose own loss does. TRL shifts them for any model."""
    if _leaves_shift_to_user(trainer):
        trainer.planner.parser = replace(trainer.planner.parser, shifts=not trainer.feed.brings_labels())


def micro_batch_reason(trainer: "Trainer", model: nn.Module) -> str | None:
    """Return why the run has to keep its micro-batches, for the model as it has last been probed.

    An order, a weighting or a budget asks for whole steps. Then this says how the run differs from the stock one.
    """
    loss, differences = trainer.planner.loss, _skipped_methods(trainer)
    if not loss.is_stock:
        say_differences(differences)
        return None
    differences = loss.differences(model) + differences
    has_our_labels = _leaves_shift_to_user(trainer) and trainer.planner.parser.shifts  # and so no stock result
    if trainer.is_drop_in and not has_our_labels and _follows_micro_batches(trainer):
        differences.append(
            f"The stock loss of {type(stock_model(model)).__name__} sums or averages the micro-batches' means, and "
            "depends on gradient_accumulation_steps and on the number of processes"
        )
    reasons = list(differences)
    if changes_batches(trainer):  # which whole steps can serve too, if they are asked for
        reasons.append("Your _prepare_inputs expects padded micro-batches")
    if reasons and trainer.packing.on_one_process() == Packing(mode=trainer.packing.mode):
        return reasons[0]
    say_differences(differences)
    return None


def _leaves_shift_to_user(trainer: "Trainer") -> bool:
    loss = trainer.planner.loss
    uses_models_loss = trainer.is_drop_in and not trainer.prepares_data and isinstance(loss, CrossEntropy)
    return uses_models_loss and loss.head.own_loss == "unshifted"


def _follows_micro_batches(trainer: "Trainer") -> bool:
    """The stock trainer divides by a step's tokens only in a language model that takes their count."""
    args, loss = trainer.args, trainer.planner.loss
    if args.world_size == 1 and (args.gradient_accumulation_steps == 1 or not trainer.is_in_train):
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

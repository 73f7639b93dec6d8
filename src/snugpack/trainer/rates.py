"""The learning rate of a run that is resumed."""

from typing import Any

import transformers
from torch.optim.lr_scheduler import LambdaLR

from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.private.trainer import set_last_rates

OWN_RATE = "own_rate"  # in a group of parameters that does not follow ``learning_rate``


class NewRate(transformers.TrainerCallback):
    """A checkpoint brings its own learning rate, whatever the arguments say. This gives them the last word.

    So a finished run that is given more steps does not take the first of them at a rate of zero.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        scheduler, rate = parts["lr_scheduler"], args.learning_rate
        before = getattr(scheduler, "base_lrs", [rate])[0]
        if not state.global_step:
            return
        if not isinstance(scheduler, LambdaLR):
            if before == rate:
                return
            raise SnugpackError(f"This schedule cannot change its rate. Resume with training.learning_rate={before:g}.")
        if before != rate:
            logger.info(f"Going on with training.learning_rate={rate:g} in place of {before:g}.")
            scheduler.base_lrs = [group.get(OWN_RATE, rate) for group in parts["optimizer"].param_groups]
        for group, own, shape in zip(
            parts["optimizer"].param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
        ):
            group["initial_lr"], group["lr"] = own, own * shape(scheduler.last_epoch)
        set_last_rates(scheduler, [group["lr"] for group in parts["optimizer"].param_groups])

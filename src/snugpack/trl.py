"""TRL's ``SFTTrainer``, with whole-step packing, bounded memory and chunked logits."""

from typing import Any, ClassVar

import transformers

from snugpack.losses.base import Loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.private import trainer as private
from snugpack.runner import Runner, StepResult
from snugpack.trainer import Trainer

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("snugpack.trl needs TRL. Install snugpack's trl extra.") from error

__all__ = ["SFTTrainer"]


class SFTTrainer(Trainer, trl.SFTTrainer):
    """``trl.SFTTrainer`` with the same data, steps, losses and gradients. It takes TRL's arguments and ``packing``."""

    reproduced: ClassVar[tuple[type, ...]] = (transformers.Trainer, trl.SFTTrainer)
    prepares_data: ClassVar[bool] = True

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._runner is not None and logs.keys() & {"loss", "eval_loss"}:
            private.log_token_count(self)
        super().log(logs, *args, **kwargs)

    def _whole_step(self, runner: Runner, samples: list[Any]) -> StepResult:
        private.count_tokens(self, sum(len(path) for sample in samples for path in sample.paths))
        return super()._whole_step(runner, samples)

    def _choose_loss(self) -> Loss | None:
        loss = super()._choose_loss()
        if isinstance(loss, CrossEntropy):
            loss.like_trl = True
        return loss

    def _padding_reasons(self) -> list[str]:
        options = {
            f"loss_type={self.args.loss_type}": self.args.loss_type != "nll",
            "activation_offloading": self.args.activation_offloading,
            "The router's balancing loss": self.aux_loss_enabled,
            "A data set with pictures": private.has_pictures(self),
        }
        own = [f"{option} needs padded micro-batches" for option, used in options.items() if used]
        return own + super()._padding_reasons()

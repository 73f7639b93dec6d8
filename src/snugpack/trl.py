"""TRL's ``SFTTrainer``, with whole-step packing, bounded memory and chunked logits."""

from typing import Any, ClassVar

import transformers

from snugpack.losses.base import Loss
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.plan.planner import Step, StepPlan
from snugpack.trainer import Trainer

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("snugpack.trl needs TRL. Install snugpack's trl extra.") from error

__all__ = ["SFTTrainer"]


class SFTTrainer(Trainer, trl.SFTTrainer):
    """``trl.SFTTrainer`` with the same data, steps, losses and gradients. It takes TRL's arguments and ``packing``."""

    _reproduced: ClassVar[tuple[type, ...]] = (transformers.Trainer, trl.SFTTrainer)
    _prepares_data: ClassVar[bool] = True

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._engine is not None and logs.keys() & {"loss", "eval_loss"}:
            self._metrics["train" if self.model.training else "eval"]["num_tokens"] = [self._total_train_tokens]
        super().log(logs, *args, **kwargs)

    def _count(self, step: Step, plan: StepPlan) -> None:
        super()._count(step, plan)
        self._total_train_tokens += sum(len(path) for sample in step.samples for path in sample.paths)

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
            "A data set with pictures": self._is_vision_dataset,
        }
        own = [f"{option} needs padded micro-batches" for option, used in options.items() if used]
        return own + super()._padding_reasons()

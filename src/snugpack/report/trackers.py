"""What TensorBoard and W&B are told beyond the stock trainer's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import indent
from typing import Any

import yaml
from accelerate.utils import patch_environment
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.integrations import TensorBoardCallback, WandbCallback

from snugpack.settings.recipe import Wandb


class WholeRecipe(TrainerCallback):
    """The stock callbacks come earlier in the trainer's list, so they have opened their runs by now."""

    def __init__(self, trainer: Trainer, fields: dict[str, Any]) -> None:
        self._callbacks, self._fields = trainer.callback_handler.callbacks, fields

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        for callback in self._callbacks if state.is_world_process_zero else ():
            if isinstance(callback, TensorBoardCallback):
                text = yaml.safe_dump(self._fields, sort_keys=False, allow_unicode=True)
                callback.tb_writer.add_text("recipe", indent(text, "    "))  # Markdown leaves a code block as it is
            elif isinstance(callback, WandbCallback):
                import wandb

                wandb.config.update({"recipe": self._fields}, allow_val_change=True)


@contextmanager
def wandb_environment(wandb: Wandb) -> Iterator[None]:
    """These take effect only with ``training.report_to=wandb``."""
    names = {"ENTITY": wandb.entity, "PROJECT": wandb.project, "TAGS": wandb.tag, "RUN_GROUP": wandb.group}
    with patch_environment(**{f"WANDB_{name}": value for name, value in names.items() if value}):
        yield

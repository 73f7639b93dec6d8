"""What all tasks on tokens have in common."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from snugpack import models
from snugpack.attach.model import stock_model
from snugpack.data.reading import Stream
from snugpack.losses.base import Loss
from snugpack.models.base_folder import restore_tokenizer
from snugpack.models.beside import reason_for_base, save_base, save_magnitudes, saved_adapter
from snugpack.notices import logger
from snugpack.report.page import Preview
from snugpack.report.preview import token_preview
from snugpack.run.checkpoint import staged
from snugpack.run.folder import MERGED
from snugpack.runner import TokenPlanner
from snugpack.settings.model import Model
from snugpack.tasks.base import Task
from snugpack.trainer import Trainer
from snugpack.vision.processor import PictureProcessor


class TokenTask(Task):
    auto: ClassVar[Any] = None  # the auto class of transformers that loads the model, unless it is a language model
    runs_in_stock: ClassVar[bool] = True  # whether transformers alone gives the trained model's answers
    planner: TokenPlanner

    @abstractmethod
    def loss(self) -> Loss: ...

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The one that is saved with the model, if it has one."""

    @property
    def processor(self) -> PictureProcessor | None:
        return None

    def adapt(self, base: Any) -> dict[str, Any]:
        """Change the base model if need be, and return options for a LoRA on it."""
        return {}

    def config_changes(self) -> dict[str, Any]:
        """Return what the data says of the model's configuration."""
        return {}

    def make_planner(self) -> TokenPlanner:
        return TokenPlanner(self.loss(), self.recipe.packing, self.processor)

    def load_model(self) -> Any:
        sets = [self.data.train, *self.data.held.values()]
        for rows in sets:
            self.planner.bounds(rows, self.args.device.type)  # which refuses a sample that is over the budget
        facts = replace(self.data.facts, largest_id=max(rows.facts.largest_id for rows in sets))
        loading = self.config_changes() | ({} if self.auto is None else {"auto": self.auto})
        return models.load_for_training(
            self.recipe.model, self.args, tokenizer=self.tokenizer, facts=facts, adapt=self.adapt, **loading
        )

    def preview(self) -> Preview:
        return token_preview(
            self.recipe, self.args, self.data, self.first_epoch(), self.planner, self.tokenizer, self.auto
        )

    def make_trainer(self, **options: Any) -> Trainer:
        return Trainer(processing_class=self.tokenizer, **options)

    def finish(self, trainer: Trainer, folder: Path) -> dict[str, Any]:
        summary: dict[str, Any] = {"packed": self.planner.layout.packs, "layout": self.planner.layout.name}
        if isinstance(self.data.train, Stream):
            self.data.train.reading.report()
        settings = self.recipe.model
        with staged(folder) as staging:
            if self.args.should_save and settings.uses_lora:
                self._complete_adapter(saved_adapter(settings, folder), staging)
            elif self.args.should_save:
                restore_tokenizer(settings, folder)
        if settings.lora.merge:
            with staged(folder) as staging:
                if self.args.should_save:
                    models.save_merged(settings, folder, staging / MERGED)
            summary["merged"] = str(folder / MERGED)
        return summary

    def _complete_adapter(self, adapter: Model, staging: Path) -> None:
        save_magnitudes(Path(str(adapter.name)), staging)
        reason = reason_for_base(adapter) if self.runs_in_stock and self.recipe.model.lora.with_base else None
        if reason:
            logger.debug(
                f"transformers would not know {reason} from the adapter alone, so its base is saved beside it."
            )
            config = stock_model(self.model).config
            save_base(adapter, staging, **({"pad_token_id": config.pad_token_id} if self.auto else {}))

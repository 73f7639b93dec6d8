"""``task=dpo``: prefer the chosen answer to the rejected one."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from snugpack.data.store import Store
from snugpack.errors import SnugpackError, logger
from snugpack.objectives.dpo import DpoObjective, Scorer
from snugpack.objectives.protocol import Step
from snugpack.settings.recipe import Recipe
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import text_preview
from snugpack.tasks.sft import text_job
from snugpack.tasks.text import Text, load_text
from snugpack.trainer import Trainer
from snugpack.trainer.engine import Engine
from snugpack.trainer.feed import first_epoch

REFERENCE = "reference.safetensors"
_FORMAT = "1"
_CHUNK = 64  # pairs that each process scores between two meetings


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {"learning_rate": 1e-5 if recipe.model.lora.rank else 1e-6}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    return text_preview(recipe, args, _load(recipe, args), DpoObjective)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    text = _load(recipe, args)
    plain = text_job(recipe, args, text, DpoObjective(recipe.packing, recipe.dpo.beta))
    held = None if text.eval is None else Pairs(text.eval)
    trainer = partial(DpoTrainer, origin=repr(replace(recipe.model, lora=type(recipe.model.lora)(), cache_dir=None)))
    return replace(plain, train=Pairs(text.train), eval=held, trainer=trainer)


def _load(recipe: Recipe, args: TrainingArguments) -> Text:
    if recipe.data.streaming or recipe.data.too_long == "split":
        raise SnugpackError(
            "task=dpo scores whole pairs in advance, so it takes neither data.streaming nor too_long=split."
        )
    return load_text(recipe, args, pairs=True)


class Pairs:
    """Stored pairs, each with its reference score; NaN until that is known."""

    def __init__(self, rows: Store) -> None:
        self.rows, self.lengths, self.where = rows, rows.lengths, rows.where
        self.reference = np.full(len(rows), np.nan, dtype=np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.rows[index], "reference": float(self.reference[index])}


class DpoTrainer(Trainer):
    """Scores the pairs with the original weights before the first step, so no second model is needed."""

    def __init__(self, *args: Any, origin: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sets = {"train": self.train_dataset} | ({} if self.eval_dataset is None else {"eval": self.eval_dataset})
        digest = hashlib.sha256(origin.encode())
        for pairs in self._sets.values():
            digest.update(pairs.rows.fingerprint().encode())
        self._origin = digest.hexdigest()
        self.add_callback(_BeforeFirstStep(self))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(resume_from_checkpoint, str):
            self._load_reference(Path(resume_from_checkpoint).parent / REFERENCE)
            # The checkpoint is about to replace the weights, and a longer run needs more pairs.
            if not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
                self.score_reference(self.model, original=True)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def score_reference(self, model: nn.Module, *, original: bool) -> None:
        missing = {name: [i for i in self._needed(name) if np.isnan(p.reference[i])] for name, p in self._sets.items()}
        if count := sum(map(len, missing.values())):
            if not original:
                raise SnugpackError(f"{count:,} pairs have no reference score. Resume with the first run's settings.")
            logger.info(f"Scoring {count:,} pairs with the original weights.")
            engine = Engine(model, Scorer(self.packing), self.accelerator)
            for name, indices in missing.items():
                self._score(engine, self._sets[name], indices)
        if self.args.should_save:
            path = Path(self.args.output_dir, REFERENCE)
            scores = {name: pairs.reference for name, pairs in self._sets.items()}
            save_file(scores, path.with_suffix(".partial"), metadata={"format": _FORMAT, "origin": self._origin})
            path.with_suffix(".partial").replace(path)

    def _needed(self, name: str) -> Sequence[int]:
        """A run that ends within its first epoch needs only the pairs that it will reach."""
        args, pairs = self.args, self._sets[name]
        foreseen = (
            args.train_sampling_strategy in ("random", "sequential") and args.accelerator_config.use_seedable_sampler
        )
        if name == "train" and foreseen and args.max_steps > 0:
            steps = first_epoch(pairs, self._objective, args)
            if args.max_steps < len(steps):
                return [index for step in steps[: args.max_steps] for index in step]
        return range(len(pairs))

    def _score(self, engine: Engine, pairs: Pairs, indices: list[int]) -> None:
        scorer, args = engine.objective, self.args
        assert isinstance(scorer, Scorer)
        budget = self.packing.budget or scorer.extent(pairs, args.device.type).ceiling
        for start in range(0, len(indices), _CHUNK * args.world_size):
            own = indices[start : start + _CHUNK * args.world_size][args.process_index :: args.world_size]
            step = Step(samples=scorer.collate([pairs[index] for index in own]), budget=budget, training=False)
            _, _, budget = engine.run_step(step)
            for index, gap in gather_object(list(zip(own, scorer.gaps(), strict=True))):
                pairs.reference[index] = gap

    def _load_reference(self, path: Path) -> None:
        if not path.exists():
            return
        with safe_open(path, "np") as stored:
            if stored.metadata()["format"] != _FORMAT:
                raise SnugpackError(f"{path} is from a newer snugpack. Upgrade to resume this run.")
            if stored.metadata()["origin"] != self._origin:
                raise SnugpackError(f"{path} was made from other data or another model. Resume with the first run's.")
            for name, pairs in self._sets.items():
                pairs.reference[:] = stored.get_tensor(name)


class _BeforeFirstStep(TrainerCallback):
    def __init__(self, trainer: DpoTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.score_reference(self._trainer.model_wrapped, original=state.global_step == 0)

"""``task=dpo``: prefer the chosen answer to the rejected one."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn
from transformers import TrainerCallback

from snugpack.attach.dropout import without_dropout
from snugpack.data.samples import Splits
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.files import check_version, replacing
from snugpack.losses.dpo import Dpo, answer_score
from snugpack.losses.logprobs import LogProbs
from snugpack.notices import logger, say_once
from snugpack.run.checkpoint import opens
from snugpack.runner import Runner, TokenPlanner
from snugpack.runner.scoring import score_rows
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.text import CausalTask
from snugpack.trainer import Trainer
from snugpack.trainer.order import first_epoch
from snugpack.trainer.resuming import is_sharded

REFERENCE = "reference.safetensors"
_FORMAT = 1


class DpoTask(CausalTask):
    pairs = True

    @classmethod
    def defaults(cls, recipe: Recipe) -> dict[str, Any]:
        return {"learning_rate": 1e-5 if recipe.model.uses_lora else 1e-6}

    def loss(self) -> Dpo:
        return Dpo(self.recipe.dpo.beta)

    def read_data(self) -> Splits:
        if self.recipe.data.streaming or self.recipe.data.too_long == "split":
            raise SnugpackError(
                "task=dpo scores whole pairs in advance, so it takes neither data.streaming nor too_long=split."
            )
        if self.recipe.packing.weighting == "token":
            raise SnugpackError("packing.weighting=token does not apply to task=dpo, where every pair weighs the same.")
        return super().read_data()

    def make_trainer(self, **options: Any) -> Trainer:
        origin = reference_origin(self.recipe.model)
        return DpoTrainer(origin=origin, held=self.data.held.values(), processing_class=self.tokenizer, **options)


def reference_origin(model: Model) -> str:
    """Name the weights that the reference scores come from. Stored scores are keyed on this very text.

    A new setting that changes those weights may be added at the end, but only where it differs from its default.
    """
    return (
        f"Model(name={model.name!r}, init={model.init!r}, quantize={model.quantize!r}, config={model.config!r}, "
        f"cache_dir=None, trust_remote_code={model.trust_remote_code!r}, "
        "lora=Lora(rank=0, alpha=None, targets=None, merge=False))"
    )


class DpoTrainer(Trainer):
    """Scores the pairs with the original weights before the first step, so no second model is needed."""

    def __init__(self, *args: Any, origin: str, held: Iterable[Store] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Held-out sets are stored by place, since their names may change.
        self._sets = {"train": self.train_dataset} | {f"eval{place or ''}": pairs for place, pairs in enumerate(held)}
        digest = hashlib.sha256(origin.encode())
        for pairs in self._sets.values():
            digest.update(pairs.fingerprint().encode())
            pairs.extras["reference"] = np.full(len(pairs), np.nan, dtype=np.float32)  # until it is known
        self._scores = {name: pairs.extras["reference"] for name, pairs in self._sets.items()}
        self._origin = digest.hexdigest()
        self.add_callback(_BeforeFirstStep(self))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(resume_from_checkpoint, str):
            self._load_reference(Path(resume_from_checkpoint).parent / REFERENCE)
            # The checkpoint is about to replace the weights, and a longer run needs more pairs.
            if not is_sharded(self):
                self.score_reference(self.model, original=True)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def score_reference(self, model: nn.Module, *, original: bool) -> None:
        missing = {name: [i for i in self._needed(name) if np.isnan(own[i])] for name, own in self._scores.items()}
        count = sum(map(len, missing.values()))
        if count:
            if not original:
                raise SnugpackError(f"{count:,} pairs have no reference score. Resume with the first run's settings.")
            logger.info(f"Scoring {count:,} pairs with the original weights.")
            planner = TokenPlanner(LogProbs(), self.packing, self.planner.parser.processor)
            scorer = Runner(model, planner, self.accelerator)
            scorer.budget = self.budget
            with without_dropout(model):
                for name, indices in missing.items():
                    for index, (good, bad) in score_rows(scorer, self._sets[name], indices):
                        self._scores[name][index] = float(answer_score(good) - answer_score(bad))
        if self.args.should_save:
            with replacing(Path(self.args.output_dir, REFERENCE)) as draft:
                save_file(self._scores, draft, metadata={"format": str(_FORMAT), "origin": self._origin})

    def _needed(self, name: str) -> Sequence[int]:
        """A run that ends within its first epoch needs only the pairs that it will reach."""
        args, pairs = self.args, self._sets[name]
        foreseen = (
            args.train_sampling_strategy in ("random", "sequential") and args.accelerator_config.use_seedable_sampler
        )
        if name == "train" and foreseen and args.max_steps > 0:
            steps = first_epoch(pairs, self.planner, args)
            if args.max_steps < len(steps):
                return [index for step in steps[: args.max_steps] for index in step]
        return range(len(pairs))

    def _load_reference(self, path: Path) -> None:
        if not opens(path):  # the scores can be made again
            return
        with safe_open(path, "np") as stored:
            check_version(stored.metadata()["format"], _FORMAT, path)
            if stored.metadata()["origin"] != self._origin:
                say_once(f"The pairs' tokens, or the model's name, differ from those of {path}, so it is scored again.")
                return
            for name, scores in self._scores.items():
                scores[:] = stored.get_tensor(name)


class _BeforeFirstStep(TrainerCallback):
    def __init__(self, trainer: DpoTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.score_reference(self._trainer.model_wrapped, original=state.global_step == 0)

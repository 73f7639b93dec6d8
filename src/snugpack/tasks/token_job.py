"""The job of any task on tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack import models
from snugpack.data.held_out import named_sets
from snugpack.data.reading import Stream
from snugpack.objective import TokenObjective
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets
from snugpack.tasks.folder import whole_files
from snugpack.tasks.job import Job
from snugpack.trainer import Trainer


def token_job(
    recipe: Recipe,
    args: TrainingArguments,
    sets: Datasets,
    objective: TokenObjective,
    *,
    adapt: Callable[[Any], dict[str, Any]] = lambda base: {},
    finish: Callable[[Trainer, Path], dict[str, Any]] = lambda trainer, folder: {},
    **loading: Any,
) -> Job:
    """Check the data against the budget, then load the model. ``adapt`` and ``loading`` are ``load_for_training``'s."""
    held = named_sets(sets.eval).values()
    for rows in filter(None, (sets.train, *held)):
        objective.bounds(rows, args.device.type).check(recipe.packing.budget, objective.unit)

    def finish_and_merge(trainer: Trainer, folder: Path) -> dict[str, Any]:
        summary = {"packed": objective.layout.packs, "layout": objective.layout.name, **finish(trainer, folder)}
        if isinstance(sets.train, Stream):
            sets.train.reading.report()
        if not recipe.model.lora.merge:
            return summary
        with whole_files(folder) as staging:
            if args.should_save:
                models.save_merged(recipe.model, folder, staging / "merged")
        return summary | {"merged": str(folder / "merged")}

    known = [sets.facts, *(getattr(rows, "facts", {}) for rows in held)]  # held-out tokens need embeddings too
    facts = sets.facts | {"largest_id": max(one.get("largest_id", 0) for one in known)}
    return Job(
        model=models.load_for_training(
            recipe.model, args, tokenizer=sets.tokenizer, facts=facts, adapt=adapt, **loading
        ),
        objective=objective,
        train=sets.train,
        eval=sets.eval,
        tokenizer=sets.tokenizer,
        facts=sets.facts,
        finish=finish_and_merge,
    )

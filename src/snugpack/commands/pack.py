"""``snugpack pack``: a recipe's samples as fixed-length packs in a Parquet file."""

from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugpack.data.files.packs import Member, Wording, write_packs
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.plan.packs import advice, pack
from snugpack.settings.recipe import Recipe
from snugpack.tasks.sft import SftTask
from snugpack.trainer.order import order_seed, step_size


def export(recipe: Recipe) -> dict[str, Any]:
    """Pack all of ``data.train``. A share for evaluation can be held out when the packs are trained on."""
    if recipe.task != "sft":
        raise SnugpackError(f"snugpack pack writes samples for task=sft, not task={recipe.task}.")
    if recipe.data.weights:
        raise SnugpackError(
            "Packs hold each sample once. Remove data.weights, or pack each source and weigh the packs."
        )
    path, task = _destination(recipe), SftTask(recipe)
    args, data, capacity = task.args, task.opened.data, task.opened.data.max_length
    if capacity is None:
        raise SnugpackError("The model states no length limit. Give the length of a pack, as in data.max_length=2048.")
    rows = task.read(replace(data, streaming=False), "train")
    chat = Wording(task.trained_template(rows.facts), list(rows.facts.end_tokens)) if rows.facts.chat else None
    paths = _paths(rows)
    settings = recipe.pack
    packs = pack(
        paths[:, 2], capacity, algorithm=settings.algorithm, max_per_pack=settings.max_per_pack, seed=order_seed(args)
    )

    def members(indices: np.ndarray) -> list[Member]:
        return [
            Member(rows.paths(row)[place], *rows.sources[row].tolist()) for row, place, _ in paths[indices].tolist()
        ]

    fillings = (getattr(task.tokenizer, "pad_token_id", None), getattr(task.tokenizer, "eos_token_id", None), 0)
    pad_id = next(token for token in fillings if token is not None) if settings.pad else None
    write_packs(path, map(members, packs), capacity=capacity, pad_id=pad_id, files=rows.files, chat=chat)
    logger.info(advice(len(paths), len(packs), step_size(args), (args.adam_beta1, args.adam_beta2)))
    return {
        "file": str(path),
        "samples": len(paths),
        "tokens": int(paths[:, 2].sum()),
        "capacity": capacity,
        "packs": len(packs),
        "lower_bound": packs.lower_bound,
        "fill": packs.fill,
        "packing_factor": len(paths) / len(packs),
    }


def _destination(recipe: Recipe) -> Path:
    name = recipe.pack.out or Path(recipe.training.get("output_dir") or "", "packs.parquet")
    path = Path(name).expanduser()
    if path.suffix.lower() != ".parquet":
        raise SnugpackError(f"pack.out={name} must end in .parquet.")
    if path.exists():
        raise SnugpackError(f"{path} already exists. Remove it, or choose another file with pack.out.")
    return path


def _paths(rows: Store) -> np.ndarray:
    """Return ``[paths, 3]``: each path's row in the store, its place in that row, and its length."""
    paths = array("q")
    for row in range(len(rows)):
        for place, path in enumerate(rows.paths(row)):
            paths.extend((row, place, len(path)))
    return np.asarray(paths).reshape(-1, 3)

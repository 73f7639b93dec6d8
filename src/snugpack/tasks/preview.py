"""``snugpack plan`` for text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from transformers import TrainingArguments

from snugpack.data.encode import Part
from snugpack.errors import SnugpackError
from snugpack.objectives.protocol import Step, Work
from snugpack.objectives.text import TextObjective
from snugpack.plan.sample import IGNORE
from snugpack.report.text import TextReport
from snugpack.settings.packing import Mode, Packing
from snugpack.settings.recipe import Recipe
from snugpack.tasks.job import Preview
from snugpack.tasks.text import Text
from snugpack.trainer.feed import first_epoch

_MOST_PLANNED = 50_000  # samples; the counts of a larger epoch are scaled up from its first steps


def text_preview(
    recipe: Recipe, args: TrainingArguments, text: Text, make: Callable[[Packing], TextObjective]
) -> Preview:
    rows, packing, device = text.train, recipe.packing, args.device.type
    objective = make(packing)
    extent = objective.extent(rows, device)
    extent.check(packing.budget, objective.unit)
    budget = packing.budget or extent.ceiling
    steps = first_epoch(rows, objective, args)
    if not steps:
        raise SnugpackError("training.dataloader_drop_last leaves no step: there are fewer samples than one batch.")
    planned = steps[: max(1, _MOST_PLANNED // len(steps[0]))]
    scale = sum(map(len, steps)) / sum(map(len, planned))

    def plan(samples: Sequence[Any], mode: Mode) -> Work:
        planner = make(replace(packing, mode=mode))
        planner.device = device
        return planner.plan(Step(samples=samples, budget=budget, micro_batch=args.train_batch_size))

    modes: set[Mode] = {"flat", "tree", packing.mode}
    computed, passes = dict.fromkeys(("off", "flat", "tree"), 0.0), 0
    for step in planned:
        samples = objective.collate([rows[index] for index in step])
        works = {mode: plan(samples, mode) for mode in modes}
        computed["off"] += works["flat"].padded or 0
        computed["flat"] += works["flat"].computed
        computed["tree"] += works["tree"].computed
        passes += len(works[packing.mode].passes)
    lengths, totals = rows.lengths, rows.totals()
    figures = {
        "format": text.facts["format"],
        **totals,
        "lengths": {"shortest": int(lengths.min()), "median": int(np.median(lengths)), "longest": int(lengths.max())},
        "steps": len(steps),
        "passes": round(passes * scale),
        "budget": budget,
        "computed_tokens": {mode: round(count * scale) for mode, count in computed.items()},
    }
    if scale > 1:
        figures["counts_scaled_from_steps"] = len(planned)
    if text.eval is not None:
        figures["eval_samples"] = text.eval.totals()["samples"]
    if text.facts["too_long"]["samples_touched"]:
        figures["too_long"] = text.facts["too_long"]
    first = objective.collate([rows[index] for index in steps[0]])
    report = TextReport(
        name=str(recipe.data.train),
        figures=figures,
        where=rows.where(0),
        sample=[_stretches(part, text.tokenizer) for part in rows.parts(0)[:2]],
        lengths=np.array(lengths),
        step=[path for sample in objective.samples(first, epoch=0, training=True) for path in sample],
        micro_batch=args.train_batch_size,
        passes=[one.layout for one in plan(first, packing.mode).passes],
    )
    return Preview(figures=figures, screen=report.screen(), page=report.page)


def _stretches(part: Part, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text, cut where supervision begins and ends."""
    supervised = [False, *(part.labels[1:] != IGNORE).tolist()]
    stretches: list[tuple[str, bool]] = []
    before: list[int] = []  # many tokenizers write the space before a word only after another word
    for flag, group in groupby(zip(part.tokens.tolist(), supervised, strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in group]
        if tokenizer is None:
            stretches.append((" ".join(map(str, ids)) + " ", flag))
        else:
            stretches.append((tokenizer.decode(before + ids)[len(tokenizer.decode(before)) :], flag))
        before = ids
    return stretches

"""``snugpack plan`` for a task on tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from transformers import TrainingArguments

from snugpack import models
from snugpack.attach.comparison import unpackable_on_error
from snugpack.attach.forest import ForestLayout
from snugpack.attach.keeping import PICTURES, SHARDED, Keeping, find_keeping
from snugpack.attach.layout import Layout
from snugpack.attach.miniature import miniature
from snugpack.attach.pictures.probe import foresee_pictures
from snugpack.attach.pictures.vision import picture_token
from snugpack.attach.probe import probe
from snugpack.attention.rule import Unpackable
from snugpack.data.held_out import named_sets
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.objective import TokenObjective
from snugpack.plan.planner import Step, StepPlan
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.report.tokens import TokenReport
from snugpack.settings.packing import Mode
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets
from snugpack.tasks.job import Preview
from snugpack.tasks.memory import measure, memory_summary
from snugpack.tasks.overview import data_overview, overview, total_steps
from snugpack.trainer.advice import advice_on
from snugpack.trainer.order import first_epoch

_MOST_PLANNED = 50_000  # samples; the counts of a larger epoch are scaled up from its first steps


def token_preview(recipe: Recipe, args: TrainingArguments, sets: Datasets, objective: TokenObjective) -> Preview:
    rows, packing, device, loss = sets.train, recipe.packing, args.device.type, objective.loss
    probed = loss.causal and not loss.needs_views
    layout, keeping = _foreseen_layout(recipe, rows) if probed else (ForestLayout(causal=loss.causal), Keeping())
    keeping = Keeping(SHARDED) if args.fsdp or args.deepspeed else keeping
    bounds = objective.bounds(rows, device)
    bounds.check(packing.budget, objective.unit)
    budget = packing.budget or bounds.ceiling
    steps = first_epoch(rows, objective, args)
    if not steps:
        raise SnugpackError("training.dataloader_drop_last leaves no step: there are fewer samples than one batch.")
    planned = steps[: max(1, _MOST_PLANNED // len(steps[0]))]
    scale = sum(map(len, steps)) / sum(map(len, planned))

    def plan(samples: Sequence[Any], mode: Mode) -> StepPlan:
        planner = TokenObjective(loss, replace(packing, mode=mode), device)
        if mode != "off":
            planner.layout, planner.keeping = replace(layout, mode=mode, device=device), keeping
        return planner.plan(Step(samples=samples, budget=budget, micro_batch=args.train_batch_size))

    modes: set[Mode] = {"flat", "tree", packing.mode}
    computed, passes = dict.fromkeys(("off", "flat", "tree"), 0.0), 0
    supervised, fullest, advice = 0, 0, list[str]()
    for step in planned:
        samples = objective.collate([rows[index] for index in step])
        plans = {mode: plan(samples, mode) for mode in modes}
        computed["off"] += plans["flat"].padded or 0
        computed["flat"] += plans["flat"].computed
        computed["tree"] += plans["tree"].computed
        passes += len(plans[packing.mode].passes)
        advice = advice or list(filter(None, [plans[packing.mode].advice]))
        fullest = max([fullest, *(one.held for one in plans[packing.mode].passes)])
        supervised += sum(len(path.at) for one in plans["flat"].passes for path in one.paths)
    advice += advice_on(rows, objective, args) if layout.packs else []
    lengths, totals = rows.lengths, rows.totals()
    if not loss.causal:  # an encoder's labels are made for each step
        totals["supervised_tokens"] = round(supervised * scale)
    summary = {
        **data_overview(sets.facts),
        **totals,
        "lengths": {"shortest": int(lengths.min()), "median": int(np.median(lengths)), "longest": int(lengths.max())},
        "steps": len(steps),
        "passes": round(passes * scale),
        "budget": budget,
        "layout": "padded" if packing.mode == "off" and not loss.needs_views else layout.name,
        "computed_tokens": {mode: round(count * scale) for mode, count in computed.items()},
    }
    if advice:
        summary["advice"] = " ".join(advice)
    if scale > 1:
        summary["counts_scaled_from_steps"] = len(planned)
    if held := {name: own.totals() for name, own in named_sets(sets.eval).items()}:
        summary["eval_samples"] = sum(own["samples"] for own in held.values())
        if "" not in held:
            summary["eval_sets"] = [{"name": name, **own} for name, own in held.items()]
    if sets.facts["too_long"]["samples_touched"]:
        summary["too_long"] = sets.facts["too_long"]
    size = measure(recipe, pictures=bool(sets.facts.get("pictures")))
    summary |= overview(recipe, args, total_steps(args, len(steps)), size.trained if size else None)
    if size:
        least = bounds.largest * (2 if loss.whole_samples else 1)  # a pair is never cut in two
        summary["memory"] = memory_summary(size, recipe, args, least, fullest)
    first = objective.collate([rows[index] for index in steps[0]])
    shown = loss.samples(objective.collate([rows[0]]), epoch=0, training=False)
    report = TokenReport(
        name=recipe.data.name("train"),
        summary=summary,
        where=rows.where(0),
        sample=[_stretches(path, sets.tokenizer) for sample in shown for path in sample.paths][:2],
        lengths=np.array(lengths),
        step=[
            path
            for sample in loss.samples(first, epoch=0, training=True)
            for path in (sample.paths if loss.whole_samples else [max(sample.paths, key=len)])
        ],
        micro_batch=args.train_batch_size,
        passes=[one.batch for one in plan(first, packing.mode).passes],
    )
    return Preview(summary=summary, screen=report.screen(), page=report.page)


def _foreseen_layout(recipe: Recipe, rows: Store) -> tuple[Layout, Keeping]:
    """What the probe finds on the model's architecture, built small with random weights."""
    config = models.load_config(recipe.model)
    try:
        with unpackable_on_error():
            layout, specimens = probe(model := miniature(config)), rows.picture_paths()
            if specimens:
                return foresee_pictures(model, layout, specimens[0], picture_token(config)), Keeping(PICTURES)
            return layout, find_keeping(model, layout)
    except Unpackable:
        say_once("This architecture cannot be tried without its weights, so the plan assumes the forest layout.")
        return ForestLayout(), Keeping()


def _stretches(path: TokenPath, tokenizer: Any) -> list[tuple[str, bool]]:
    """The sample's text, cut where supervision begins and ends."""
    supervised = [False, *(path.labels[1:] != IGNORE).tolist()]
    tokens = path.tokens if path.shift else np.where(supervised, path.labels, path.tokens)  # what a mask stands for
    pictures = {picture.start: picture for picture in path.pictures}
    hidden = {at for picture in path.pictures for at in range(picture.start + 1, picture.end)}
    shown = [at for at in range(len(path)) if at not in hidden]
    stretches: list[tuple[str, bool]] = []
    before: list[int] = []  # many tokenizers write the space before a word only after another word
    for (flag, picture), group in groupby(shown, key=lambda at: (supervised[at], pictures.get(at))):
        ids = tokens[list(group)].tolist()
        if picture:
            stretches.append((f"[picture, {picture.end - picture.start:,} tokens]", flag))
        elif tokenizer is None:
            stretches.append((" ".join(map(str, ids)) + " ", flag))
        else:
            stretches.append((tokenizer.decode(before + ids)[len(tokenizer.decode(before)) :], flag))
        before = ids
    return stretches

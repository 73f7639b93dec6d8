"""``snugpack plan`` for a task on tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from transformers import TrainingArguments

from snugpack import models
from snugpack.attention.rule import Unpackable
from snugpack.data.samples import Splits
from snugpack.data.store import Store
from snugpack.layouts.base import Layout
from snugpack.layouts.forest import ForestLayout
from snugpack.layouts.split import splitting_obstacle
from snugpack.notices import say_once
from snugpack.plan.planner import Step, StepPlan
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.probe import probe
from snugpack.probe.comparison import unpackable_on_error
from snugpack.probe.keeping import PICTURES, Keeping
from snugpack.probe.miniature import miniature
from snugpack.probe.pictures import foresee_pictures
from snugpack.report.gain import predicted_gain
from snugpack.report.memory import cards_needed, measure, memory_summary
from snugpack.report.overview import data_overview, overview, total_steps
from snugpack.report.page import Preview
from snugpack.report.tokens import TokenReport
from snugpack.runner import TokenPlanner
from snugpack.settings.packing import Mode
from snugpack.settings.recipe import Recipe
from snugpack.trainer.order import advice_on
from snugpack.vision.tower import picture_token

_PRICED_STEPS = 200
_MOST_PLANNED = 50_000  # samples; the counts of a larger epoch are scaled up from its first steps


@dataclass
class _Work:
    """What the planned steps add up to."""

    computed: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("off", "flat", "tree"), 0.0))  # by mode
    passes: int = 0
    supervised: int = 0
    fullest: int = 0  # the most tokens that a pass holds
    advice: str | None = None


def token_preview(
    recipe: Recipe,
    args: TrainingArguments,
    data: Splits,
    steps: list[Sequence[int]],
    planner: TokenPlanner,
    tokenizer: Any,
    auto: Any,
) -> Preview:
    """``steps`` are the rows of the first epoch's. ``auto`` builds the model if it is an encoder."""
    rows, packing, device, loss = data.train, recipe.packing, args.device.type, planner.loss
    probed = loss.causal and not loss.needs_views
    layout, keeping = _foreseen_layout(recipe, rows) if probed else (ForestLayout(causal=loss.causal), Keeping())
    bounds = planner.bounds(rows, device)
    planner.foresee(replace(layout, device=device), keeping)
    budget, spread = packing.budget or bounds.ceiling, packing.sequence_parallel

    def samples_of(step: Sequence[int]) -> list[Any]:
        return planner.parse([rows[index] for index in step])

    def plan(samples: list[Any], mode: Mode) -> StepPlan:
        in_mode = TokenPlanner(loss, replace(packing.on_one_process(), mode=mode))
        in_mode.foresee(replace(layout, device=device), planner.keeping)
        return in_mode.plan(Step(samples=samples, budget=budget * spread, micro_batch=args.train_batch_size))

    planned = steps[: max(1, _MOST_PLANNED // len(steps[0]))]
    scale = sum(map(len, steps)) / sum(map(len, planned))
    size = measure(recipe, auto, pictures=bool(data.facts.pictures))
    work = _add_up(map(samples_of, planned), plan, packing.mode)
    advice = [work.advice] if work.advice else []
    advice += advice_on(rows, planner, args) if layout.packs else []
    lengths, totals = rows.lengths, rows.totals()
    if not loss.causal:  # an encoder's labels are made for each step
        totals["supervised_tokens"] = round(work.supervised * scale)
    summary = {
        **data_overview(data),
        **totals,
        "lengths": {"shortest": int(lengths.min()), "median": int(np.median(lengths)), "longest": int(lengths.max())},
        "steps": len(steps),
        "passes": round(work.passes * scale),
        "budget": budget,
        "layout": planner.layout.name,
        "computed_tokens": {mode: round(count * scale) for mode, count in work.computed.items()},
    }
    if size and size.prices and not (data.facts.pictures or loss.needs_views):
        sampled = map(samples_of, planned[:: max(1, len(planned) // _PRICED_STEPS)])
        summary["predicted_speedup"] = predicted_gain(sampled, planner, size.prices, args.train_batch_size)
    if advice:
        summary["advice"] = " ".join(advice)
    if scale > 1:
        summary["counts_scaled_from_steps"] = len(planned)
    summary |= _held_out_figures(data)
    if data.facts.too_long.samples_touched:
        summary["too_long"] = asdict(data.facts.too_long)
    trained = None
    if size:
        trained = size.adapter if recipe.model.uses_lora else size.parameters - size.towers
    summary |= overview(recipe, args, total_steps(args, len(steps)), trained)
    if size:
        least = bounds.longest * (2 if loss.whole_samples else 1)  # a pair is never cut in two
        summary["memory"] = memory_summary(size, recipe, args, least, work.fullest)
        if loss.can_split and not (data.facts.pictures or splitting_obstacle(planner.layout)):
            summary["memory"]["for_the_longest"] = cards_needed(size, recipe, args, bounds.longest)

    first_step = samples_of(steps[0])
    first = loss.samples(first_step, epoch=0, training=True)
    shown = loss.samples(samples_of([0]), epoch=0, training=False)
    report = TokenReport(
        name=recipe.data.name("train"),
        summary=summary,
        where=rows.where(0),
        sample=[_stretches(path, tokenizer) for sample in shown for path in sample.paths][:2],
        lengths=np.array(lengths),
        step=[path for one in first for path in (one.paths if loss.whole_samples else [max(one.paths, key=len)])],
        micro_batch=args.train_batch_size,
        passes=[one.batch for one in plan(first_step, packing.mode).passes],
    )
    return Preview(summary=summary, screen=report.screen(), page=report.page)


def _add_up(steps: Iterable[list[Any]], plan: Callable[[list[Any], Mode], StepPlan], own_mode: Mode) -> _Work:
    work = _Work()
    modes: set[Mode] = {"flat", "tree", own_mode}
    for step in steps:
        plans = {mode: plan(step, mode) for mode in modes}
        own = plans[own_mode]
        work.computed["off"] += plans["flat"].padded or 0
        work.computed["flat"] += plans["flat"].computed
        work.computed["tree"] += plans["tree"].computed
        work.passes += len(own.passes)
        work.advice = work.advice or own.advice
        work.fullest = max([work.fullest, *(one.held for one in own.passes)])
        work.supervised += sum(len(path.at) for one in plans["flat"].passes for path in one.paths)
    return work


def _held_out_figures(data: Splits) -> dict[str, Any]:
    held = [{"name": name, **rows.totals()} for name, rows in data.held.items()]
    if not held:
        return {}
    figures = {"eval_samples": sum(own["samples"] for own in held)}
    return figures if "" in data.held else figures | {"eval_sets": held}


def _foreseen_layout(recipe: Recipe, rows: Store) -> tuple[Layout, Keeping]:
    """Return what the probe finds on the model's architecture, built small with random weights."""
    config = models.load_config(recipe.model)
    try:
        with unpackable_on_error():
            found, specimens = probe(miniature(config)), rows.picture_paths()
            if specimens:
                layout = foresee_pictures(found.model, found.layout, specimens[0], picture_token(config))
                return layout, Keeping(PICTURES)
            return found.layout, found.keeping
    except Unpackable:
        say_once("This architecture cannot be tried without its weights, so the plan assumes the forest layout.")
        return ForestLayout(), Keeping()


def _stretches(path: TokenPath, tokenizer: Any) -> list[tuple[str, bool]]:
    """Return the sample's text, cut where supervision begins and ends."""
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

"""``snugpack eval``: a saved model's loss and exact matches on a file."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from snugpack import models
from snugpack.commands.trained import as_trained, saved_task
from snugpack.data.causal_reading import CausalReading
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.held_out import hold_out
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.losses.classification import Classification
from snugpack.losses.matches import Matches
from snugpack.notices import logger
from snugpack.objective import TokenObjective
from snugpack.plan.planner import Step
from snugpack.report.progress import progress_bar
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.step import run_passes
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.classify import for_trained_head
from snugpack.tasks.datasets import open_model
from snugpack.trainer.order import order_seed

_CHUNK = 256  # rows planned together
_MISSES = 5  # how many are named

Scored = Iterator[tuple[int, list[Tensor]]]
"""For each sample, its row and the outputs of its paths."""


def evaluate(recipe: Recipe) -> dict[str, Any]:
    """The rows are those of ``data.eval``; or those that ``data.eval_share`` holds out; or all of ``data.train``."""
    if not recipe.data.eval and not recipe.data.train:
        raise SnugpackError("Name the file, as in data.eval=rows.jsonl.")
    if (task := saved_task(recipe)) not in ("sft", "dpo", "classify"):
        other = " Use snugpack gist eval." * (task == "gist")
        raise SnugpackError(f"snugpack eval serves task=sft, dpo and classify, not task={task}.{other}")
    classifies = task == "classify"
    kept = {name: value for name, value in recipe.training.items() if name in ("seed", "data_seed", "use_cpu")}
    args = training_arguments(replace(recipe, training=kept), {})
    config, tokenizing, data = open_model(recipe, causal=not classifies)
    data, split = replace(data, streaming=False), "eval" if data.eval else "train"
    logger.info(f"Evaluating {recipe.model.name} on {'the held-out rows of ' * bool(data.eval_share)}data.{split}.")

    def read(data: Data) -> Store:
        if not classifies:
            return CausalReading(as_trained(data, tokenizing.stock), tokenizing, split, pairs=task == "dpo").store()
        rows = EncoderReading(data, tokenizing, split, labelled=True).store()
        return for_trained_head(rows, data.name(split), config)

    if not (sets := {name: read(own) for name, own in data.eval_sets().items()}):
        rows = read(data)
        sets = hold_out(rows, data, order_seed(args))[1] if data.eval_share else rows.by_source() or {"": rows}
    loss, packing = Classification() if classifies else Matches(), replace(recipe.packing, order="trainer")
    objective = TokenObjective(loss, packing, processor=tokenizing.processor)
    bounds = {name: objective.bounds(rows, args.device.type) for name, rows in sets.items()}
    for own in bounds.values():
        own.check(packing.budget, objective.unit)
    loading: dict[str, Any] = {"auto": AutoModelForSequenceClassification} if classifies else {}
    model = models.load_for_inference(recipe.model, args.device, **loading).requires_grad_(False)
    objective.prepare(model)
    figures = {}
    for name, rows in sets.items():
        scored = _scored(model, objective, rows, packing.budget or bounds[name].ceiling)
        figures[name] = _label_figures(rows, scored) if classifies else _text_figures(rows, scored, task)
    if "" in figures:
        return {"model": recipe.model.name, **figures[""]}
    each = [{"name": name, **own} for name, own in figures.items()]
    return {"model": recipe.model.name, "loss": fmean(own["loss"] for own in each), "sets": each}


def _scored(model: nn.Module, objective: TokenObjective, rows: Store, budget: int) -> Scored:
    with progress_bar() as bar:
        for start in bar.track(range(0, len(rows), _CHUNK), description="Evaluating"):
            places = range(start, min(start + _CHUNK, len(rows)))
            samples = [(index, sample) for index in places for sample in objective.collate([rows[index]])]
            step = Step(samples=[sample for _, sample in samples], budget=budget, training=False)
            passes = objective.plan(step).passes
            outputs, number = run_passes(objective, model, passes).outputs if passes else {}, 0
            for index, sample in samples:  # a path with nothing to predict has no output
                own = (outputs.get(number + offset, torch.empty(0, 2)) for offset in range(len(sample.paths)))
                yield index, [output.cpu() for output in own]
                number += len(sample.paths)


def _text_figures(rows: Store, scored: Scored, task: str) -> dict[str, Any]:
    """Greedy decoding writes an answer exactly if each of its tokens is the likeliest after those before it."""
    logprob = right = tokens = preferred = 0.0
    matches = []
    for index, outputs in scored:
        if task == "dpo":
            chosen, rejected = outputs
            preferred += bool(chosen[:, 0].sum() > rejected[:, 0].sum())
            outputs = [chosen]
        if len(answer := torch.cat(outputs)):
            own_logprob, own_right = answer.double().sum(0).tolist()
            logprob, right, tokens = logprob + own_logprob, right + own_right, tokens + len(answer)
            matches.append((index, own_right == len(answer)))
    if not matches:
        raise SnugpackError(f"{rows.files[0]} has no supervised token, so there is nothing to evaluate.")
    figures = {"samples": len(matches), "loss": -logprob / tokens, "token_accuracy": right / tokens}
    return figures | ({"chosen_likelier": preferred / len(matches)} if task == "dpo" else {}) | _exact(rows, matches)


def _label_figures(rows: Store, scored: Scored) -> dict[str, Any]:
    logits, labels = torch.stack([outputs[0] for _, outputs in scored]), torch.tensor(rows.extras["label"])
    if labels.is_floating_point():
        return {"samples": len(labels), "loss": functional.mse_loss(logits[:, 0], labels.flatten().float()).item()}
    matches = list(enumerate((logits.argmax(1) == labels).tolist()))
    return {"samples": len(labels), "loss": functional.cross_entropy(logits, labels).item(), **_exact(rows, matches)}


def _exact(rows: Store, matches: list[tuple[int, bool]]) -> dict[str, Any]:
    missed = [index for index, matched in matches if not matched]
    count = len(matches) - len(missed)
    first = [rows.where(index) for index in missed[:_MISSES]]
    return {"exact_matches": count, "exact_match": count / len(matches), "first_misses": first}

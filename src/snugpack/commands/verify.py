"""``snugpack verify``: the run's first step, packed and on the stock model one sample at a time."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import set_seed

from snugpack import models
from snugpack.attach.comparison import probe_paths
from snugpack.attach.model import stock_model
from snugpack.errors import SnugpackError
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.notices import logger
from snugpack.objective import TokenObjective, default_budget
from snugpack.plan.planner import Step
from snugpack.plan.sample import Sample, TokenPath
from snugpack.settings.recipe import Recipe
from snugpack.step import run_passes
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.datasets import causal_datasets
from snugpack.trainer.order import first_epoch


def compare(recipe: Recipe) -> dict[str, Any]:
    """Dropout is off, and the precision is float32 unless the recipe asks for bfloat16."""
    if recipe.task != "sft":
        raise SnugpackError(f"snugpack verify checks task=sft, not task={recipe.task}.")
    args = training_arguments(replace(recipe, training={**recipe.training, "fp16": False}), {})
    set_seed(args.seed)
    whole = replace(recipe, data=replace(recipe.data, streaming=False))
    sets = causal_datasets(whole, args) if recipe.data.train else None
    objective = TokenObjective(CrossEntropy(), recipe.packing, processor=sets.processor if sets else None)
    samples = []
    if sets is not None:
        rows = sets.train
        objective.bounds(rows, args.device.type).check(recipe.packing.budget, objective.unit)
        samples = objective.collate([rows[index] for step in first_epoch(rows, objective, args)[:1] for index in step])
    known = {} if sets is None else {"tokenizer": sets.tokenizer, "facts": sets.facts}
    model = models.load_trainable(recipe.model, args, **known).eval()
    stock_model(model).config.get_text_config().output_router_logits = False  # it depends on who shares a pass
    if not recipe.model.quantize:
        model.to(args.device)
    if not samples:
        logger.info("There is no data.train, so the samples are random tokens.")
        samples = [Sample((TokenPath.causal(path.tokens),)) for path in probe_paths(model)]
    precision = torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16)
    expected_loss = _stock_backward(model, samples, objective, precision)
    expected = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    with precision:
        objective.prepare(model)
    longest = max(len(path) for sample in samples for path in sample.paths)
    budget = recipe.packing.budget or default_budget(objective.layout.device, longest)
    passes = objective.plan(Step(samples=samples, budget=budget)).passes or [objective.filler(1, 1)]
    loss = run_passes(objective, model, passes, lambda loss, last: loss.backward(), lambda: precision).loss.item()
    differences = {
        "loss_difference": abs(loss - expected_loss) / max(abs(expected_loss), 1e-30),
        "gradient_difference": _distance(model, expected),
    }
    tolerance = 0.1 if args.bf16 else 1e-4
    return {
        "packed": objective.layout.packs,
        "layout": objective.layout.name,
        "samples": len(samples),
        "passes": len(passes),
        "stock_loss": expected_loss,
        "loss": loss,
        **differences,
        "tolerance": tolerance,
        "exact": all(value <= tolerance for value in differences.values()),
    }


def _stock_backward(
    model: nn.Module, samples: list[Sample], objective: TokenObjective, precision: torch.autocast
) -> float:
    device, total = stock_model(model).device, 0.0
    counts = [sum(len(path.at) for path in sample.paths) for sample in samples]
    for sample, count in zip(samples, counts, strict=True):
        divisor = sum(counts) if objective.weighting == "token" else count * sum(map(bool, counts))
        for path in (path for path in sample.paths if len(path.at)):
            inputs = {"input_ids": torch.tensor(path.tokens, dtype=torch.long)[None]}
            inputs |= objective.processor.stock_inputs(path) if objective.processor and path.pictures else {}
            with precision:
                logits = model(**{name: values.to(device) for name, values in inputs.items()}, use_cache=False).logits[
                    0
                ]
            targets = torch.tensor(path.targets, dtype=torch.long, device=logits.device)
            loss = nn.functional.cross_entropy(logits[path.at].float(), targets, reduction="sum") / divisor
            loss.backward()
            total += loss.item()
    return total


def _distance(model: nn.Module, expected: dict[str, Tensor]) -> float:
    """The norm of the difference over the norm of the stock gradient."""
    error = size = 0.0
    for name, parameter in model.named_parameters():
        stock = expected.get(name, torch.zeros(())).double()
        error += float((stock if parameter.grad is None else parameter.grad.cpu() - stock).square().sum())
        size += float(stock.square().sum())
    return math.sqrt(error / max(size, 1e-60))

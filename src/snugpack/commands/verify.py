"""``snugpack verify``: the run's first step as training computes it, and on the stock model one sample at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from snugpack import models
from snugpack.attach.checkpointing import checkpointing
from snugpack.attach.comparison import probe_paths
from snugpack.attach.hub_kernels import optional_hub_kernels, without_hub_kernels
from snugpack.attach.model import stock_model
from snugpack.attach.rounding import allowance, precision_of, rounded_otherwise
from snugpack.attach.trial import without_dropout
from snugpack.errors import SnugpackError
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.models.liger import apply_liger
from snugpack.notices import logger
from snugpack.objective import TokenObjective, default_budget
from snugpack.plan.planner import Step
from snugpack.plan.sample import Sample, TokenPath, longest_path
from snugpack.settings.recipe import Recipe
from snugpack.step import run_passes
from snugpack.tasks.arguments import training_arguments
from snugpack.tasks.datasets import causal_datasets
from snugpack.trainer.order import first_epoch

_FIRST_SCALE = 2.0**16  # of a float16 loss, as in training


@dataclass(frozen=True)
class _Result:
    loss: float
    gradient: dict[str, Tensor]  # on the CPU


def compare(recipe: Recipe) -> dict[str, Any]:
    """Dropout is off. The precision and the kernels are those of training, and the stock model has only the first."""
    if recipe.task != "sft":
        raise SnugpackError(f"snugpack verify checks task=sft, not task={recipe.task}.")
    args = training_arguments(recipe, {})
    model, objective, samples = _load(recipe, args)
    dtype = models.compute_dtype(args)
    precision = partial(torch.autocast, args.device.type, dtype, enabled=dtype != torch.float32)
    measure = partial(_measure, model, args)
    stock_step = partial(_stock_backward, model, samples, objective, precision)
    with precision():
        step = precision_of(dtype, args.device)
    with optional_hub_kernels(), without_hub_kernels(model):
        expected, tolerance = measure(stock_step), 1e-4
        if step is not None:
            with rounded_otherwise(model, step):
                tolerance = allowance(_distance(measure(stock_step), expected), step)
    apply_liger(model, args)
    with precision():
        objective.prepare(model)
    longest = longest_path(samples)
    budget = recipe.packing.budget or default_budget(objective.layout.device, longest)
    passes = objective.plan(Step(samples=samples, budget=budget)).passes or [objective.filler(1, 1)]

    def packed_step(scale: float) -> float:
        return run_passes(objective, model, passes, lambda loss, last: (loss * scale).backward(), precision).loss.item()

    actual = measure(packed_step)
    differences = {
        "loss_difference": abs(actual.loss - expected.loss) / max(abs(expected.loss), 1e-30),
        "gradient_difference": _distance(actual, expected),
    }
    kernels = [kernel.name for kernel in getattr(objective.layout, "varlen", ())] + ["Liger"] * args.use_liger_kernel
    return {
        "packed": objective.layout.packs,
        "layout": objective.layout.name,
        "precision": str(dtype).removeprefix("torch."),
        **({"kernels": kernels} if kernels else {}),
        "samples": len(samples),
        "passes": len(passes),
        "stock_loss": expected.loss,
        "loss": actual.loss,
        **differences,
        "tolerance": tolerance,
        "exact": all(value <= tolerance for value in differences.values()),
    }


def _load(recipe: Recipe, args: TrainingArguments) -> tuple[Any, TokenObjective, list[Sample]]:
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
    model = models.load_trainable(recipe.model, args, **known)
    stock_model(model).config.get_text_config().output_router_logits = False  # it depends on who shares a pass
    if not recipe.model.quantize:
        model.to(args.device)
    with optional_hub_kernels():
        model.train()
    if not samples:
        logger.info("There is no data.train, so the samples are random tokens.")
        samples = [Sample((TokenPath.causal(path.tokens),)) for path in probe_paths(model)]
    return model, objective, samples


def _measure(model: nn.Module, args: TrainingArguments, step: Callable[[float], float]) -> _Result:
    """``step`` goes backward from the loss times a scale, which falls until nothing overflows."""
    scale = _FIRST_SCALE if args.mixed_precision == "fp16" else 1.0
    while True:
        model.zero_grad()
        with checkpointing(model, bool(args.gradient_checkpointing)), without_dropout(model):
            loss = step(scale)
        gradient = {name: p.grad.cpu() / scale for name, p in model.named_parameters() if p.grad is not None}
        if scale == 1 or not math.isfinite(loss) or all(part.isfinite().all() for part in gradient.values()):
            return _Result(loss, gradient)
        scale /= 16


def _stock_backward(
    model: nn.Module, samples: list[Sample], objective: TokenObjective, precision: Callable[[], Any], scale: float
) -> float:
    device, total = stock_model(model).device, 0.0
    counts = [sum(len(path.at) for path in sample.paths) for sample in samples]
    for sample, count in zip(samples, counts, strict=True):
        divisor = sum(counts) if objective.weighting == "token" else count * sum(map(bool, counts))
        for path in (path for path in sample.paths if len(path.at)):
            inputs = {"input_ids": torch.tensor(path.tokens, dtype=torch.long)[None]}
            inputs |= objective.processor.stock_inputs(path) if objective.processor and path.pictures else {}
            with precision():
                output = model(**{name: values.to(device) for name, values in inputs.items()}, use_cache=False)
            logits = output.logits[0, path.at].float()
            targets = torch.tensor(path.targets, dtype=torch.long, device=logits.device)
            loss = nn.functional.cross_entropy(logits, targets, reduction="sum") / divisor
            (loss * scale).backward()
            total += loss.item()
    return total


def _distance(actual: _Result, expected: _Result) -> float:
    """The norm of the gradients' difference over the norm of the expected one."""
    error, size, zero = 0.0, 0.0, torch.zeros(())
    for name in actual.gradient | expected.gradient:
        stock = expected.gradient.get(name, zero).double()
        error += float((actual.gradient.get(name, zero) - stock).square().sum())
        size += float(stock.square().sum())
    return math.sqrt(error / max(size, 1e-60))

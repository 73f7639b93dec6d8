"""``snugpack verify``: the run's first step as training computes it, and on the stock model one sample at a time."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from snugpack import models
from snugpack.attach.checkpointing import checkpointing
from snugpack.attach.dropout import without_dropout
from snugpack.attach.hub_kernels import try_hub_kernels, without_hub_kernels
from snugpack.attach.model import stock_model
from snugpack.attach.rounding import allowance, precision_of, rounded_otherwise
from snugpack.errors import SnugpackError
from snugpack.models.liger import apply_liger
from snugpack.notices import logger
from snugpack.plan.sample import Sample, TokenPath
from snugpack.probe.comparison import probe_paths
from snugpack.runner import Runner, TokenPlanner
from snugpack.settings.recipe import Recipe
from snugpack.tasks.sft import SftTask
from snugpack.trainer.order import step_size

_FIRST_SCALE = 2.0**16  # of a float16 loss, as in training


@dataclass(frozen=True)
class _Result:
    loss: float
    gradient: dict[str, Tensor]  # on the CPU


def compare(recipe: Recipe) -> dict[str, Any]:
    """Dropout is off. The precision and the kernels are those of training, and the stock model has only the first."""
    if recipe.task != "sft":
        raise SnugpackError(f"snugpack verify checks task=sft, not task={recipe.task}.")
    task = SftTask(replace(recipe, packing=recipe.packing.on_one_process()))
    args = task.args
    model, planner, samples = _load(task)
    dtype = models.compute_dtype(args)
    precision = partial(torch.autocast, args.device.type, dtype, enabled=dtype != torch.float32)
    measure = partial(_measure, model, args)
    stock_step = partial(_stock_backward, model, samples, planner, precision)
    with precision():
        step = precision_of(dtype, args.device)
    with without_hub_kernels(model):
        expected, tolerance = measure(stock_step), 1e-4
        if step is not None:
            with rounded_otherwise(model, step):
                tolerance = allowance(_distance(measure(stock_step), expected), step)
    apply_liger(model, args)
    results = []

    def packed_step(scale: float) -> float:
        with precision():
            results.append(Runner(model, planner, scale=scale).backward(samples, micro_batch=args.train_batch_size))
        return results[-1].outcome.loss.item()

    actual = measure(packed_step)
    differences = {
        "loss_difference": abs(actual.loss - expected.loss) / max(abs(expected.loss), 1e-30),
        "gradient_difference": _distance(actual, expected),
    }
    kernels = [kernel.name for kernel in getattr(planner.layout, "varlen", ())]
    if args.use_liger_kernel:
        kernels.append("Liger")
    return {
        "packed": planner.layout.packs,
        "layout": planner.layout.name,
        "precision": str(dtype).removeprefix("torch."),
        **({"kernels": kernels} if kernels else {}),
        "samples": len(samples),
        "passes": len(results[-1].plan.passes),
        "stock_loss": expected.loss,
        "loss": actual.loss,
        **differences,
        "tolerance": tolerance,
        "exact": all(value <= tolerance for value in differences.values()),
    }


def _load(task: SftTask) -> tuple[Any, TokenPlanner, list[Sample]]:
    """Return the model, the planner and the first step, as ``snugpack train`` has them."""
    recipe, args = task.recipe, task.args
    if recipe.data.train:
        samples = _first_step(task)
        with tempfile.TemporaryDirectory() as args.output_dir:  # loading may save a base model that has no name
            model, planner = task.model, task.planner
    else:
        logger.info("There is no data.train, so the samples are random tokens.")
        set_seed(args.seed)
        model, planner = models.load_trainable(recipe.model, args), TokenPlanner(task.loss(), recipe.packing)
        samples = [Sample((TokenPath.causal(path.tokens),)) for path in probe_paths(model)]
    stock_model(model).config.get_text_config().output_router_logits = False  # it depends on who shares a pass
    if not recipe.model.quantize:
        model.to(args.device)
    try_hub_kernels(model)
    return model.train(), planner, samples


def _first_step(task: SftTask) -> list[Sample]:
    if task.recipe.data.streaming:
        task.args.max_steps = 1
        return task.planner.parse(list(islice(task.data.train, step_size(task.args))))
    return task.planner.parse([task.data.train[index] for index in task.first_epoch()[0]])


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
    model: nn.Module, samples: list[Sample], planner: TokenPlanner, precision: Callable[[], Any], scale: float
) -> float:
    device, total = stock_model(model).device, 0.0
    counts = [sum(len(path.at) for path in sample.paths) for sample in samples]
    for sample, count in zip(samples, counts, strict=True):
        divisor = sum(counts) if planner.weighting == "token" else count * sum(map(bool, counts))
        for path in (path for path in sample.paths if len(path.at)):
            inputs = {"input_ids": torch.tensor(path.tokens, dtype=torch.long)[None]}
            if path.pictures and planner.parser.processor:
                inputs |= planner.parser.processor.stock_inputs(path)
            with precision():
                output = model(**{name: values.to(device) for name, values in inputs.items()}, use_cache=False)
            logits = output.logits[0, path.at].float()
            targets = torch.tensor(path.targets, dtype=torch.long, device=logits.device)
            loss = nn.functional.cross_entropy(logits, targets, reduction="sum") / divisor
            (loss * scale).backward()
            total += loss.item()
    return total


def _distance(actual: _Result, expected: _Result) -> float:
    """Return the norm of the gradients' difference over the norm of the expected one."""
    error, size, zero = 0.0, 0.0, torch.zeros(())
    for name in actual.gradient | expected.gradient:
        stock = expected.gradient.get(name, zero).double()
        error += float((actual.gradient.get(name, zero) - stock).square().sum())
        size += float(stock.square().sum())
    return math.sqrt(error / max(size, 1e-60))

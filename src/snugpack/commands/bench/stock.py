"""What someone without snugpack would run: the stock trainer of each task, given the packed arm's steps."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers
from transformers import TrainingArguments

from snugpack.attach.model import padding_id
from snugpack.commands.bench.timing import give_steps
from snugpack.data.padding import pad_rows
from snugpack.data.samples import as_row
from snugpack.plan.sample import IGNORE, Sample, TokenPath
from snugpack.settings.recipe import Recipe
from snugpack.tasks.job import Job
from snugpack.tasks.preparing import build_trainer

Steps = Sequence[Sequence[Sample]]


@dataclass(frozen=True)
class Peer:
    trainer: transformers.Trainer
    name: str
    micro_batch: int
    differences: tuple[str, ...] = ()  # why its loss may be another


def stock_trainer(recipe: Recipe, args: TrainingArguments, job: Job, steps: Steps, micro_batch: int) -> Peer:
    """``recipe`` has ``packing.mode=off``, for the tasks that have no stock trainer."""
    if recipe.task in ("sft", "classify", "mlm"):
        peer = _padded(recipe, _as_stock(recipe, args, micro_batch), job, steps)
    elif recipe.task == "dpo" and (pairs := _trl_pairs(job, steps)):
        peer = _trl(recipe, _as_stock(recipe, args, micro_batch), job, pairs)
    else:
        return _one_at_a_time(recipe, args, job)
    return replace(peer, name=peer.name + ", with Liger" * args.use_liger_kernel)


def _as_stock(recipe: Recipe, args: TrainingArguments, micro_batch: int) -> TrainingArguments:
    """One device, as the packed arm has; and Liger's fused loss, which snugpack's own default leaves out."""
    args.per_device_train_batch_size, args._n_gpu = micro_batch, min(1, args.n_gpu)
    args.liger_kernel_config = recipe.training.get("liger_kernel_config")
    return args


def _padded(recipe: Recipe, args: TrainingArguments, job: Job, steps: Steps) -> Peer:
    objective: Any = job.objective
    rows = [
        [as_row([replace(sample, paths=(_predicted(path),))]) for sample in step for path in sample.paths]
        for step in steps
    ]
    pad_id = getattr(job.tokenizer, "pad_token_id", None)
    collator = partial(pad_rows, pad_id=padding_id(job.model) if pad_id is None else pad_id, parser=objective.parser)
    trainer = transformers.Trainer(job.model, args, collator, [row for step in rows for row in step])
    give_steps(trainer, list(map(len, rows)))
    counts = objective.loss.causal and trainer.model_accepts_loss_kwargs
    differences = {
        "the stock Trainer averages the micro-batches' means": args.gradient_accumulation_steps > 1 and not counts,
        "the stock Trainer has no packing.weighting=sample": objective.weighting == "sample",
    }
    name = "transformers.Trainer on padded batches"
    name += ", a row for each turn that the template rewrites" * (sum(map(len, rows)) > sum(map(len, steps)))
    return Peer(trainer, name, args.per_device_train_batch_size, tuple(filter(differences.get, differences)))


def _predicted(path: TokenPath) -> TokenPath:
    """For some models the stock trainer would divide by a row's first label too, which nothing predicts."""
    return replace(path, labels=np.r_[IGNORE, path.labels[1:]]) if path.shift and len(path.labels) else path


def _trl_pairs(job: Job, steps: Steps) -> list[list[dict[str, list[int]]]] | None:
    """``None`` unless TRL is installed and takes these pairs: a prompt of text, and answers supervised throughout."""
    if find_spec("trl") is None or job.tokenizer is None:
        return None
    pairs: list[list[dict[str, list[int]]]] = []
    for step in steps:
        pairs.append([])
        for good, bad in (sample.paths for sample in step):
            if any(path.pictures or not len(path.at) or np.ptp(path.at) >= len(path.at) for path in (good, bad)):
                return None
            prompt, other = (path.tokens[: path.at[0] + 1].tolist() for path in (good, bad))
            if prompt != other:
                return None
            answers = {"chosen_ids": good.targets.tolist(), "rejected_ids": bad.targets.tolist()}
            pairs[-1].append({"prompt_ids": prompt, **answers})
    return pairs


def _trl(recipe: Recipe, args: TrainingArguments, job: Job, pairs: list[list[dict[str, list[int]]]]) -> Peer:
    import datasets
    import trl

    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_list([pair for step in pairs for pair in step])
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of options that the user has not written for TRL
        config = trl.DPOConfig(**given, beta=recipe.dpo.beta, max_length=None, precompute_ref_log_probs=True)
        config._n_gpu = min(1, config.n_gpu)
        trainer = Tokenised(job.model, args=config, train_dataset=rows, processing_class=job.tokenizer)
    give_steps(trainer, list(map(len, pairs)))
    return Peer(trainer, "trl.DPOTrainer, with the reference scored in advance", args.per_device_train_batch_size)


def _one_at_a_time(recipe: Recipe, args: TrainingArguments, job: Job) -> Peer:
    """The same sampler draws the same steps. A given budget keeps the user's choice of checkpointing."""
    if recipe.task == "dpo":  # whose padded passes follow the micro-batch
        args.gradient_accumulation_steps *= args.per_device_train_batch_size
        args.per_device_train_batch_size = 1
    packing = replace(recipe.packing, budget=2 * job.objective.bounds(job.train, args.device.type).largest)
    trainer = build_trainer(replace(recipe, packing=packing), args, job)
    return Peer(trainer, "one sample a pass (packing.mode=off), for want of a stock trainer", 1)

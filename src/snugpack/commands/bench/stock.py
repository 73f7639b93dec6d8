"""What someone without snugpack would run: the stock trainer of each task, given the packed arm's steps."""

import dataclasses
import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers
from transformers import TrainingArguments

from snugpack.attach.model import padding_id, stock_model
from snugpack.commands.bench.timing import give_steps
from snugpack.data.padding import pad_rows
from snugpack.data.parser import as_row
from snugpack.layouts.forest import ForestLayout
from snugpack.plan.sample import IGNORE, Sample, TokenPath
from snugpack.private.trainer import taking_tokens, use_one_device
from snugpack.probe import probe
from snugpack.tasks.base import Task
from snugpack.tasks.tokens import TokenTask

Steps = Sequence[Sequence[Sample]]
_JOINED_ON_CPU, _JOINED_ON_GPU = 512, 2048  # tokens: enough to fill the device, and few enough for a dense mask


@dataclass(frozen=True)
class Peer:
    trainer: transformers.Trainer
    name: str
    micro_batch: int
    differences: tuple[str, ...] = ()  # why its loss may be another


def stock_trainer(task: Task, steps: Steps, micro_batch: int) -> Peer:
    """The task has ``packing.mode=off``, in case there is no stock trainer for it."""
    peer = None
    if isinstance(task, TokenTask) and task.recipe.task in ("sft", "classify", "mlm"):
        peer = _padded(task, _as_stock(task, micro_batch), steps)
    elif isinstance(task, TokenTask) and task.recipe.task == "dpo":
        pairs = _trl_pairs(task, steps)
        peer = _trl(task, _as_stock(task, micro_batch), pairs) if pairs else None
    if peer is None:
        return _one_at_a_time(task)
    return replace(peer, name=f"{peer.name}, with Liger") if task.args.use_liger_kernel else peer


def _as_stock(task: Task, micro_batch: int) -> TrainingArguments:
    """Use one device, as the packed arm does; and Liger's fused loss, which snugpack's own default leaves out."""
    args = task.args
    args.per_device_train_batch_size = micro_batch
    args.liger_kernel_config = task.recipe.training.get("liger_kernel_config")
    use_one_device(args)
    return args


def unpadded_trainer(task: Task, steps: Steps) -> Peer | None:
    """Return the stock trainer at its leanest, or ``None`` if the task or the model has no such form."""
    paths = [path for step in steps for sample in step for path in sample.paths]
    if not isinstance(task, TokenTask) or task.recipe.task != "sft" or any(path.pictures for path in paths):
        return None
    if "logits_to_keep" not in inspect.signature(stock_model(task.model).forward).parameters:
        return None
    sizes, mean = [sum(len(sample.paths) for sample in step) for step in steps], sum(map(len, paths)) / len(paths)
    can_join = type(probe(task.model).layout) is ForestLayout  # other layers would mix the rows
    joined = _JOINED_ON_CPU if task.args.device.type == "cpu" else _JOINED_ON_GPU
    args = _as_stock(task, max(1, min(sizes[0], int(joined / mean))) if can_join else 1)
    rows = [{"input_ids": path.tokens.tolist(), "labels": path.labels.tolist()} for path in paths]
    trainer = transformers.Trainer(task.model, args, flattened, rows)
    give_steps(trainer, sizes)
    name = "transformers.Trainer without padding or unread logits"
    return Peer(trainer, name, args.per_device_train_batch_size) if trainer.model_accepts_loss_kwargs else None


def flattened(rows: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
    """Return the rows end to end, with logits only where there is a label. ``options`` are the stock collator's."""
    batch = transformers.DataCollatorWithFlattening(**options)(rows)
    targets = batch["labels"][:, 1:]
    read = (targets[0] != IGNORE).nonzero()[:, 0]
    return batch | {"logits_to_keep": read, "shift_labels": targets[:, read], "use_cache": False}


def _padded(task: TokenTask, args: TrainingArguments, steps: Steps) -> Peer:
    planner = task.planner
    rows = [
        [as_row([replace(sample, paths=(_predicted(path),))]) for sample in step for path in sample.paths]
        for step in steps
    ]
    pad_id = getattr(task.tokenizer, "pad_token_id", None)
    collator = partial(pad_rows, pad_id=padding_id(task.model) if pad_id is None else pad_id, parser=planner.parser)
    trainer = transformers.Trainer(task.model, args, collator, [row for step in rows for row in step])
    give_steps(trainer, list(map(len, rows)))
    counts = planner.loss.causal and trainer.model_accepts_loss_kwargs
    differences = {
        "the stock Trainer averages the micro-batches' means": args.gradient_accumulation_steps > 1 and not counts,
        "the stock Trainer has no packing.weighting=sample": planner.weighting == "sample",
    }
    name = "transformers.Trainer on padded batches"
    if sum(map(len, rows)) > sum(map(len, steps)):
        name += ", a row for each turn that the template rewrites"
    return Peer(trainer, name, args.per_device_train_batch_size, tuple(filter(differences.get, differences)))


def _predicted(path: TokenPath) -> TokenPath:
    """For some models the stock trainer would divide by a row's first label too, which nothing predicts."""
    return replace(path, labels=np.r_[IGNORE, path.labels[1:]]) if path.shift and len(path.labels) else path


def _trl_pairs(task: TokenTask, steps: Steps) -> list[list[dict[str, list[int]]]] | None:
    """Return ``None`` unless TRL is there and takes these pairs: a prompt of text, and wholly supervised answers."""
    if find_spec("trl") is None or task.tokenizer is None:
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


def _trl(task: TokenTask, args: TrainingArguments, pairs: list[list[dict[str, list[int]]]]) -> Peer:
    import datasets
    import trl

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_list([pair for step in pairs for pair in step])
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of options that the user has not written for TRL
        config = trl.DPOConfig(**given, beta=task.recipe.dpo.beta, max_length=None, precompute_ref_log_probs=True)
        use_one_device(config)
        trainer = taking_tokens(trl.DPOTrainer)(
            task.model, args=config, train_dataset=rows, processing_class=task.tokenizer
        )
    give_steps(trainer, list(map(len, pairs)))
    return Peer(trainer, "trl.DPOTrainer, with the reference scored in advance", args.per_device_train_batch_size)


def _one_at_a_time(task: Task) -> Peer:
    """The same sampler draws the same steps. A given budget keeps the user's choice of checkpointing."""
    args, recipe = task.args, task.recipe
    if recipe.task == "dpo":  # whose padded passes follow the micro-batch
        args.gradient_accumulation_steps *= args.per_device_train_batch_size
        args.per_device_train_batch_size = 1
    budget = 2 * task.planner.bounds(task.data.train, args.device.type).largest
    task.recipe = replace(recipe, packing=replace(recipe.packing, budget=budget))
    return Peer(task.trainer(), "one sample a pass (packing.mode=off), for want of a stock trainer", 1)

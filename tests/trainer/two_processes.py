"""Run under torchrun by test_processes.py. Each case trains once, and the first process writes down what was logged."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForSequenceClassification, Trainer

import snugpack
from benchmarks.processes import allow_sharding_on_a_cpu
from snugpack import Packing
from snugpack.commands.train import run
from snugpack.recipe import read_recipe
from snugpack.runner import budget
from tests.encoders import tiny_encoder
from tests.oracle import episodes, random_rows, take_gradient, tiny_model
from tests.packed import steps
from tests.packed.trl_runs import trl_trainer
from tests.trainer import split_steps
from tests.trainer.runs import arguments, history, packed_trainer, padding_collator, stock_trainer, trained
from tests.trainer.test_memory import fail_above
from tests.trainer.test_processes import commands

ENGINES = {
    "ddp": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    **{
        f"zero{stage}": {
            "use_cpu": False,
            "optim": "adamw_torch",
            "deepspeed": {
                "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
                "gradient_accumulation_steps": "auto",
                "train_micro_batch_size_per_gpu": "auto",
                "gradient_clipping": "auto",
            },
        }
        for stage in (2, 3)
    },
}
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp": "FSDP"}
# One sample takes a process's whole budget, so that pass counts differ.
UNEVEN = [*random_rows(21), {"input_ids": list(range(3, 63)), "labels": list(range(3, 63))}]
# One process has nothing to learn.
LONELY = [random_rows(1)[0], {"input_ids": [5, 6], "labels": [-100, -100]}]


def dpo(folder, under):
    trainer = trl_trainer("dpo", folder / "out", per_device_train_batch_size=2, gradient_checkpointing=True)
    with under(trainer):
        return trained(trainer)


def grpo(folder, under):
    options = {"opening": "hello, what is one and two? " * 8, "gradient_accumulation_steps": 4, "beta": 0.04}
    trainer = trl_trainer("grpo", folder / "out", lora=True, per_device_train_batch_size=1, **options)
    with under(trainer) as savings:
        logged = [entry for entry in trained(trainer) if entry[1] != "loss"]  # which is mostly rounding
    assert under is nullcontext or savings.computed < 0.7 * savings.real
    return logged


def own_steps(unused, every_time):
    """The processes' steps differ: in what they share, in rows without a gradient, and in a last call that is stock."""
    rank, results = int(os.environ["RANK"]), []
    rows = steps.groups(seed=rank)
    shared, unrelated = steps.cut(rows, 3), steps.cut(steps.groups(prompts=4, answers=1, length=20), 1)
    idle = [*shared[:3], steps.padded(rows[9:], weights=[0, 0, 0])]
    skipping = [*shared[:3], {**shared[3], "skip": True}]  # its backward goes round the model
    for ours in False, True:
        model = tiny_model().train()
        model.gradient_checkpointing_enable({"use_reentrant": not unused})
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
        results.append([])
        with snugpack.packed(model, Packing(mode="auto" if ours else "off")) as savings:
            for pair in (shared, shared), (shared, unrelated), (idle, [*shared[:3], unrelated[0]]), (shared, skipping):
                with snugpack.step(pair[rank]):
                    for number, batch in enumerate(pair[rank]):
                        with nullcontext() if every_time or number == 3 else model.no_sync():
                            loss = steps.loss_of(model, batch)
                            (0 * sum(map(torch.sum, model.parameters())) if "skip" in batch else loss).backward()
                norms = take_gradient(model).view(-1, 32).norm(dim=1).tolist()
                results[-1] += [(1, "gradient", norm) for norm in norms]
    assert savings.computed < 0.5 * savings.real
    return results


def case(folder, engine, make, rows, under=nullcontext, **options):
    settings = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2, **json.loads(json.dumps(ENGINES[engine]))}
    if rows is LONELY:
        settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    trainer = make(
        arguments(folder / "out", **settings), train_dataset=rows, eval_dataset=random_rows(11, 1), **options
    )
    with under(trainer) as savings:
        trainer.train()
    assert under is nullcontext or savings.packed_calls
    if make is packed_trainer and len(rows) == 12:  # the long prompt is kept, whatever the engine
        assert min(entry.get("work_saved", 1) for entry in trainer.state.log_history) > 0.4
    assert type(trainer.model_wrapped).__name__.startswith(WRAPPERS.get(engine, "DeepSpeedEngine"))
    return history(trainer)


def with_trials(folder, engine):
    """The budget is chosen as on a card, by passes that go backward. DeepSpeed would step its optimiser in those."""
    with (
        mock.patch.object(budget, "has_peak_counter", lambda device: True),
        mock.patch.object(budget, "_peak_bytes", lambda runner, one: runner.trial(one) or 1),
    ):
        return case(folder, engine, packed_trainer, UNEVEN)


def uneven_logprobs():
    """One process makes one pass, and the other several, of which one keeps a prefix."""
    rows, results = episodes(6) if os.environ["RANK"] == "1" else random_rows(1), []
    for ours in False, True:
        model = torch.nn.parallel.DistributedDataParallel(tiny_model())
        for _ in range(2):
            if ours:
                loss = -torch.cat(snugpack.logprobs(model, rows, packing=Packing(budget=80))).mean()
            else:
                loss = model(**padding_collator(rows)).loss
            loss.backward()
        results.append([(1, "gradient", value) for value in take_gradient(model).view(-1, 32).norm(dim=1).tolist()])
    return results


def classifier(folder, kind):
    """The stock loss of an encoder depends on the number of processes, in an evaluation after training too."""
    rows = [{"input_ids": row["input_ids"][:5], "labels": len(row["input_ids"]) % 2} for row in random_rows(12)]
    model = tiny_encoder("bert", AutoModelForSequenceClassification, vocab_size=97)
    trainer = kind(model, arguments(folder / "out", max_steps=1), train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.evaluate()
    return history(trainer)


def main(folder, engine):
    torch.set_num_threads(1)
    allow_sharding_on_a_cpu()
    results = {
        name: [
            case(folder, engine, stock_trainer, rows),
            case(folder, engine, packed_trainer, rows, packing=Packing(budget=60)),
        ]
        for name, rows in (("uneven", UNEVEN), ("lonely", LONELY), ("a long prompt", episodes(12, prompt=48)))
    }
    results["packed"] = [results["uneven"][0], case(folder, engine, stock_trainer, UNEVEN, under=snugpack.packed)]
    long = case(folder, engine, stock_trainer, episodes(12, prompt=48), under=snugpack.packed)
    results["a long prompt under packed"] = [results["a long prompt"][0], long]
    results["rows"] = [
        case(folder, engine, make, UNEVEN, model=tiny_model("lfm2"), **options)
        for make, options in [(stock_trainer, {}), (packed_trainer, {"packing": Packing(budget=60)})]
    ]
    for name, rows in ("uneven", UNEVEN), ("a long prompt", episodes(12, prompt=48)):
        shared = case(folder, engine, packed_trainer, rows, packing=Packing(budget=31, sequence_parallel=2))
        results[f"{name}, with shared passes"] = [results[name][0], shared]
    # One process keeps a prefix within a prefix, and the other has none.
    results["one keeps"] = [
        case(folder, engine, make, split_steps.LOPSIDED, **options)
        for make, options in [(stock_trainer, {}), (packed_trainer, {"packing": Packing(budget=60)})]
    ]
    results["a chosen budget"] = [results["uneven"][0], with_trials(folder, engine)]
    if engine == "ddp":
        split_steps.check_random_forests(sizes=[2], seeds=range(100, 106))
        results["a classifier"] = [classifier(folder, kind) for kind in (Trainer, snugpack.Trainer)]
        results["logprobs"] = uneven_logprobs()
        results["TRL under packed"] = [dpo(folder, nullcontext), dpo(folder, snugpack.packed)]
        results["GRPO under packed"] = [grpo(folder, nullcontext), grpo(folder, snugpack.packed)]
        for unused, every_time in (False, False), (True, False), (False, True):
            results[f"own steps {unused} {every_time}"] = own_steps(unused, every_time)
        model = fail_above(tiny_model(), 62, "backward") if os.environ["RANK"] == "1" else tiny_model()
        actual = case(folder, engine, packed_trainer, UNEVEN, model=model, packing=Packing(budget=200))
        results["one runs out of memory"] = [results["uneven"][0], actual]
    settings = [f"training.{key}={json.dumps(value).strip(chr(34))}" for key, value in ENGINES[engine].items()]
    for name, words in commands(folder).items():
        words = [*words, *settings, f"training.output_dir={folder / name}", "training.per_device_train_batch_size=2"]
        run(read_recipe([*words, "training.max_steps=3", "training.save_steps=2"]))
        run(read_recipe([*words, "training.resume_from_checkpoint=true"]))
    if os.environ["RANK"] == "0":
        (folder / "results.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

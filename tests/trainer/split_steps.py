"""Run under torchrun by test_sequence_parallel.py. Processes share passes, and the oracle is one sample at a time."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset
from torch.distributed.fsdp import fully_shard

import snugpack
import snugpack.trl
from benchmarks.processes import allow_sharding_on_a_cpu
from snugpack import Packing, SnugpackError
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.logprobs import LogProbs
from snugpack.runner import Runner, TokenPlanner
from snugpack.runner.scoring import score_rows
from tests.oracle import (
    distance,
    episodes,
    random_rows,
    random_tree,
    stock_logprobs,
    stock_step,
    take_gradient,
    tiny_model,
)
from tests.packed.steps import with_lora
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, stock_trainer, trained
from tests.words import small_tokenizer

RANK = int(os.environ.get("RANK", "0"))
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
# Heads that no group divides, fewer heads than processes, a window, sinks, a soft cap, and values of another width.
MODELS = [
    ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "head_dim": 8}),
    ("mistral", {}),
    ("gpt_oss", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    ("gemma2", {}),
    ("gpt2", {}),
    ("deepseek_v3", {**_LATENT, "first_k_dense_replace": 2, "num_key_value_heads": 4}),
    ("qwen3", {"num_attention_heads": 1, "num_key_value_heads": 1}),
]
_STEM = list(range(3, 43))
LOPSIDED = [
    *({"input_ids": _STEM + [50 + n // 4] * 8 + [60 + n] * 9, "labels": [-100] * 48 + [60 + n] * 9} for n in range(8)),
    *({"input_ids": list(range(20 + n, 70 + n)), "labels": list(range(20 + n, 70 + n))} for n in range(3)),
]


def runner_for(model, size, budget=None, loss=None):
    planner = TokenPlanner(loss or CrossEntropy(), Packing(budget=budget, sequence_parallel=size))
    return Runner(model, planner, Accelerator(cpu=True))


def check_step(model, rows, size, budget=None):
    loss, expected = stock_step(model, rows)
    runner = runner_for(model, size, budget)
    result = runner.backward(runner.planner.parse(rows))
    total = result.outcome.loss.clone()
    torch.distributed.all_reduce(total)
    assert total.item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), expected) < 1e-4
    return result.plan


def check_random_forests(sizes, seeds):
    kept = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        name, changes = MODELS[seed % len(MODELS)]
        size, model = int(rng.choice(sizes)), tiny_model(name, **changes).train()
        if rng.random() < 0.4:
            model = with_lora(model)
        if rng.random() < 0.5:
            model.gradient_checkpointing_enable({"use_reentrant": bool(rng.integers(2))})
        rows = [*random_tree(rng, int(rng.integers(1, 12))), *episodes(int(rng.integers(2, 8)), 40, seed)]
        longest = max(len(row["input_ids"]) for row in rows)
        plan = check_step(model, rows, size, -(-longest // size) + int(rng.choice([0, 3, 200])))
        kept += any(one.keeps for one in plan.passes)
    counts = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(counts, kept)
    assert any(counts)


def check_corners():
    """Some members have only padding, or nothing to score, and one of two groups has no sample."""
    for size in 2, 4:
        check_step(tiny_model(), [{"input_ids": [5, 6], "labels": [5, 6]}], size)
        check_step(tiny_model(), [{"input_ids": [5, 6, 7, 8, 9, 10], "labels": [-100] * 5 + [10]}], size)
    # Only one member has the last token, whose position sets the rotary frequencies.
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    rows = [{"input_ids": list(range(3, 40)), "labels": list(range(3, 40))}]
    gradients = []
    for size in 1, 4:
        model = tiny_model(max_position_embeddings=16, rope_parameters=rope)
        runner = runner_for(model, size)
        runner.backward(runner.planner.parse(rows))
        gradients.append(take_gradient(model))
    assert distance(*gradients) < 1e-4


def check_scores():
    model, rows = tiny_model().eval(), random_rows(7)
    scored = dict(score_rows(runner_for(model, 2, loss=LogProbs()), rows, range(len(rows))))
    assert list(scored) == list(range(len(rows)))
    for number, row in enumerate(rows):
        torch.testing.assert_close(scored[number][0], stock_logprobs(model, row).detach(), atol=1e-4, rtol=1e-4)


def check_dropout():
    model, masks = tiny_model("gpt2", embd_pdrop=0.5).train(), []
    model.transformer.drop.register_forward_hook(lambda _, given, out: masks.append(out == 0))
    runner = runner_for(model, 4)
    torch.manual_seed(0)
    runner.backward(runner.planner.parse(random_rows(8)))
    first, *others = runner.processes.group.gathered(masks[-1])
    assert all(0.4 < (first == other).float().mean() < 0.6 for other in others)


def check_sharded_own_steps():
    """Each process has samples of its own, and keeps other prefixes than the rest."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        everyones = [[*random_tree(rng, 3), *episodes(int(rng.integers(0, 9)), 50, seed + n)] for n in range(4)]
        model = tiny_model(["llama", "lfm2"][seed % 2]).train()
        expected = sum(stock_step(model, rows)[1] for rows in everyones) / 4
        if seed > 1:
            model.gradient_checkpointing_enable({"use_reentrant": seed == 2})
        for part in *model.model.layers, model:
            fully_shard(part)
        budget = max(len(row["input_ids"]) for rows in everyones for row in rows)
        snugpack.backward(model, everyones[RANK], packing=Packing(budget=budget))
        actual = torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()])
        assert distance(actual, expected) < 1e-4


def check_trainers(folder, **engine):
    def history(make, **options):
        settings = json.loads(json.dumps(engine)) | {"per_device_train_batch_size": 2, "eval_strategy": "epoch"}
        args = arguments(folder, gradient_accumulation_steps=1, gradient_checkpointing=True, **settings)
        rows = [*episodes(13, prompt=48), *random_rows(6)]
        return trained(make(args, train_dataset=rows, eval_dataset=random_rows(11, 1), **options))

    expected = history(stock_trainer)
    for packing in Packing(sequence_parallel=4), Packing(sequence_parallel=2, budget=32):
        assert_same_history(history(packed_trainer, packing=packing), expected)


def check_trl(folder):
    histories = []
    for kind, options in (trl.SFTTrainer, {}), (snugpack.trl.SFTTrainer, {"packing": Packing(sequence_parallel=2)}):
        args = trl.SFTConfig(
            folder,
            max_steps=2,
            per_device_train_batch_size=2,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            report_to="none",
        )
        rows = Dataset.from_list(random_rows(16))
        trainer = kind(
            tiny_model(vocab_size=320), args, train_dataset=rows, processing_class=small_tokenizer(), **options
        )
        histories.append(trained(trainer))
    assert_same_history(*histories)


def check_refusals(folder):
    for size, model, more, said in [
        (3, tiny_model(), {}, "does not divide the number of processes, which is 4"),
        (2, tiny_model("lfm2"), {}, "convolutions or scans"),
        (2, tiny_model("bloom"), {}, "has the rows layout"),
        (2, tiny_model("mixtral", output_router_logits=True), {}, "balancing loss"),
        (2, tiny_model("opt", layerdrop=0.3), {}, "drops layers at random"),
        (2, tiny_model(), {"label_smoothing_factor": 0.1}, "sequence_parallel=2 cannot apply"),
    ]:
        with pytest.raises(SnugpackError, match=said):
            packed_trainer(arguments(folder, **more), model=model, packing=Packing(sequence_parallel=size)).train()
    flat = Packing(sequence_parallel=2, mode="flat")  # which keeps no prefix, and so never asks what hinders that
    with pytest.raises(SnugpackError, match="drops layers at random"):
        packed_trainer(arguments(folder), model=tiny_model("opt", layerdrop=0.3), packing=flat).train()


def main(folder, engine):
    torch.set_num_threads(1)
    allow_sharding_on_a_cpu()
    if engine == "fsdp":
        check_trainers(folder, **FSDP)
        check_sharded_own_steps()
    else:
        check_trainers(folder)
        check_trl(folder)
        check_refusals(folder)
        check_random_forests(sizes=[2, 4], seeds=range(14))
        check_corners()
        check_scores()
        check_dropout()
    (folder / f"done-{RANK}").touch()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

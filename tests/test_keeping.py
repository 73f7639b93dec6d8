"""Prefixes that are kept from pass to pass, against the stock model on one sample at a time."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import snugpack
from snugpack import Packing
from snugpack.attention.kept import Kept
from tests.oracle import (
    distance,
    episodes,
    random_tree,
    stock_logprobs,
    stock_loss,
    stock_step,
    take_gradient,
    tiny_model,
)

_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
_SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 8, "sliding_window": 7}
MODELS = {
    **{name: {} for name in ("llama", "gemma2", "gpt_oss", "llama4_text", "gpt2", "roberta")},
    "deepseek_v3": {**_LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 2},
    "gemma4_text": {
        **_SHARED,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 97,
        "hidden_size_per_layer_input": 8,
    },
}
HYBRIDS = ["lfm2", "qwen3_next", "granitemoehybrid"]
TIGHT = Packing(budget=80)


@contextmanager
def counted(model):
    """The tokens of each pass, without the probe's."""
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(args[0].numel())):
        with torch.no_grad():
            snugpack.logprobs(model, [])  # a new hook has the model probed again
        sizes.clear()
        yield sizes


def tree_size(rows):
    ends = (max((n for n, label in enumerate(row["labels"]) if label != -100), default=0) for row in rows)
    return len({tuple(row["input_ids"][: n + 1]) for row, end in zip(rows, ends, strict=True) for n in range(end)})


def random_step(seed):
    rng = np.random.default_rng(seed)
    rows = random_tree(rng, rng.integers(6, 12))
    budget = int(max(len(row["input_ids"]) for row in rows) * rng.uniform(1, 1.3))
    return rows, Packing(budget=budget, weighting=("token", "sample")[seed % 2])


def assert_same_step(model, rows, packing, change=lambda: None, most=1.1):
    loss, gradient = stock_step(model, rows, packing.weighting or "token")
    change()
    with counted(model) as sizes:
        assert snugpack.backward(model, rows, packing=packing).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4
    assert max(sizes) <= packing.budget and sum(sizes) <= most * tree_size(rows)


@pytest.mark.parametrize("name", MODELS)
def test_random_trees_and_budgets_give_the_stock_gradient_at_the_trees_cost(name):
    model, first = tiny_model(name, **MODELS[name]).train(), 20 * list(MODELS).index(name)
    for seed in range(first, first + (16 if name == "llama" else 2)):
        assert_same_step(model, *random_step(seed))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrids_keep_their_convolutions_inputs_and_their_scans_states(name, reentrant):
    """Paths are several of a scan's blocks long, and branch within blocks and at their ends."""
    model, rows = tiny_model(name).train(), episodes(3, prompt=150)
    stem = rows[0]["input_ids"]
    rows += [{"input_ids": stem[:size] + stem[::-1][:40]} for size in (2, 64, 100, 128)]
    rows = [{"labels": row["input_ids"], **row} for row in rows]

    def checkpoint():
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    assert_same_step(model, rows, Packing(budget=175), checkpoint)
    assert_same_step(model, *random_step(5))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrids_logprobs_go_backward_through_a_kept_state(name):
    model, rows = tiny_model(name).train(), episodes(4, prompt=140)
    _, gradient = stock_step(model, rows)
    with counted(model) as sizes:
        (-torch.cat(snugpack.logprobs(model, rows, packing=Packing(budget=150))).mean()).backward()
    assert distance(take_gradient(model), gradient) < 1e-4 and sum(sizes) <= 1.1 * tree_size(rows)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("targets", [None, ["q_proj"], ["layers.1.self_attn.v_proj"]], ids=str)
def test_adapters_and_checkpointing_stay_exact(targets, reentrant):
    """The adapters leave some layers' keys without a gradient, or their queries too."""
    model = tiny_model().train()
    if targets:
        model = get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False))

    def checkpoint():
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    assert_same_step(model, *random_step(3), checkpoint)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_logprobs_join_what_several_passes_predict_and_go_backward_later(reentrant, caplog):
    model, rows = tiny_model().train(), [{"input_ids": row["input_ids"]} for row in episodes()]
    expected = [stock_logprobs(model, row) for row in rows]
    torch.stack(expected).cumsum(1).sin().sum().backward()
    gradient = take_gradient(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with counted(model) as sizes:
        actual = snugpack.logprobs(model, rows, packing=TIGHT)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    torch.stack(actual).cumsum(1).sin().sum().backward()
    assert distance(take_gradient(model), gradient) < 1e-4
    assert sum(sizes) <= 60 + 8 * 7 and not caplog.text


@pytest.mark.parametrize("call", [snugpack.backward, snugpack.logprobs])
def test_no_key_outlives_the_result(call, monkeypatch):
    model, keys, add = tiny_model().train(), [], Kept.add
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def watch(kept, layer, k, v):
        add(kept, layer, k, v)
        keys.extend(map(weakref.ref, kept.tensors))

    monkeypatch.setattr(Kept, "add", watch)
    call(model, episodes(), packing=TIGHT)
    gc.collect()
    assert keys and not any(key() is not None for key in keys)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_a_loss_scale_is_as_close_to_float32_as_the_stock_model_is(dtype):
    model, rows = tiny_model(attention="sdpa"), episodes(16)
    _, exact = stock_step(model, rows)
    with torch.autocast("cpu", dtype):
        loss = stock_loss(model, rows)
    loss.backward()
    stock = take_gradient(model)
    with torch.autocast("cpu", dtype), counted(model) as sizes:
        snugpack.backward(model, rows, packing=TIGHT, scale=64.0)
    assert distance(take_gradient(model) / 64, exact) < 1.5 * distance(stock, exact)
    assert sum(sizes) <= 1.1 * tree_size(rows)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(reentrant):
    model, gradients = tiny_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3).train(), []
    for _ in "ab":
        torch.manual_seed(0)
        snugpack.backward(model, episodes(), packing=TIGHT)
        gradients.append(take_gradient(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(*gradients) < 1e-5


_LONG = {"rope_type": "longrope", "original_max_position_embeddings": 64, "short_factor": [1.0] * 4}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("bloom", {}, "the rows layout"),
        ("diffllama", {}, "mixes tokens more than once"),
        ("llama", {"rope_parameters": {**_LONG, "long_factor": [4.0] * 4, "rope_theta": 100.0}}, "rotary scaling"),
    ],
)
def test_what_cannot_keep_a_prefix_stays_exact_and_says_so_once_if_it_costs(name, changes, reason, caplog):
    model = tiny_model(name, **changes)
    most = 5 if name == "bloom" else 1.1  # the rows layout embeds every cell
    assert_same_step(model, episodes(), Packing(budget=600), most=most)
    assert "budget" not in caplog.text
    for seed in 0, 1:
        assert_same_step(model, episodes(8 + seed, seed=seed), TIGHT, most=5)
    assert caplog.text.count(reason) == caplog.text.count("set packing.budget=") == 1

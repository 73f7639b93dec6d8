"""Convolutions and scans along a forest's branches, on paths that are long enough to hand states on."""

import threading

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.lfm2 import modeling_lfm2 as lfm2
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

import snugpack
from snugpack.attention import scan
from snugpack.data.padding import pad_rows
from snugpack.plan.batches import build_forest
from snugpack.plan.blocks import cut_blocks
from snugpack.plan.sample import TokenPath
from snugpack.probe import probe
from tests.oracle import VOCABULARY, distance, random_rows, stock_logprobs, stock_step, take_gradient, tiny_model


def long_rows():
    """They part before, at and after the edge of a chunk of 64, and one is the start of another."""
    rng = np.random.default_rng(0)
    stem, rows = rng.integers(3, VOCABULARY, 150).tolist(), []
    for shared, more in (150, 0), (1, 70), (63, 3), (64, 70), (65, 2), (129, 9), (128, 0):
        rows.append({"input_ids": stem[:shared] + rng.integers(3, VOCABULARY, more).tolist()})
    return rows


def slow_to_forget(name):
    """At the usual rates of decay, a wrong state would be gone after a few tokens."""
    model = tiny_model(name).train()
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data.fill_(-4)
    return model


@pytest.mark.parametrize("name", ["qwen3_next", "granitemoehybrid"])
def test_states_and_their_gradients_pass_from_block_to_block(name, monkeypatch):
    monkeypatch.setattr(scan, "_MOST_CELLS", (128, 128))
    model, rows = slow_to_forget(name), long_rows()
    _, expected = stock_step(model, rows)
    snugpack.backward(model, rows)
    sizes = [parameter.numel() for parameter in model.parameters()]
    pairs = zip(take_gradient(model).split(sizes), expected.split(sizes), strict=True)
    assert max(distance(*pair) for pair in pairs) < 1e-4


@pytest.mark.parametrize(("name", "layout"), [("qwen3_next", "forest"), ("mamba", "rows")])
def test_lora_is_exact_when_checkpointed_layers_run_again_later_in_another_thread(name, layout):
    targets = ["in_proj_qkvz", "in_proj", "x_proj", "q_proj"]
    model = get_peft_model(slow_to_forget(name), LoraConfig(target_modules=targets, init_lora_weights=False))
    rows = long_rows()[2:5]
    torch.cat([stock_logprobs(model, row) for row in rows]).sum().backward()
    expected = take_gradient(model)
    model.gradient_checkpointing_enable()
    thread = threading.Thread(target=torch.cat(snugpack.logprobs(model, rows)).sum().backward)
    thread.start()
    thread.join()
    assert distance(take_gradient(model), expected) < 1e-4 and probe(model).layout.name == layout


@pytest.mark.parametrize("left", [False, True])
def test_a_kernel_that_was_swapped_in_scans_a_shared_prefix_once_under_packed(left, monkeypatch):
    stock, cells = qwen3_next.torch_chunk_gated_delta_rule, []

    def kernel(query, *args, **kwargs):
        cells.append(query.shape[:2].numel())
        return stock(query, *args, **kwargs)

    monkeypatch.setattr(qwen3_next, "torch_chunk_gated_delta_rule", kernel)
    stem = long_rows()[0]["input_ids"][:130]
    model, batch = slow_to_forget("qwen3_next"), pad_rows([{"input_ids": [*stem, 5 + n]} for n in range(4)])
    batch = {
        name: torch.nn.functional.pad(batch[name], (2, 0) if left else (0, 2))
        for name in ("input_ids", "attention_mask")
    }
    real = batch["attention_mask"].bool()
    model(**batch).logits[real].sin().mean().backward()
    expected = take_gradient(model)
    with snugpack.packed(model):
        model(**batch)
        cells.clear()
        loss = model(**batch).logits[real].sin().mean()
    assert sum(cells) == 128 + 4 * 3 and qwen3_next.torch_chunk_gated_delta_rule is kernel
    loss.backward()
    assert distance(take_gradient(model), expected) < 1e-4


def test_a_kernel_that_ignores_its_initial_state_gets_whole_rows(monkeypatch):
    stock = qwen3_next.torch_chunk_gated_delta_rule
    forgetful = lambda *args, initial_state, **kwargs: stock(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(qwen3_next, "torch_chunk_gated_delta_rule", forgetful)
    layout = probe(slow_to_forget("qwen3_next")).layout
    assert layout.name == "rows" and not layout.mixers.modules


def test_a_fused_kernel_that_runs_only_in_training_keeps_its_rows(monkeypatch):
    fused = lambda projected, *args, **kwargs: projected[..., :32].cumsum(1)  # noqa: E731
    monkeypatch.setattr(granite, "mamba2_split_conv1d_scan_combined", fused)
    assert probe(tiny_model("granitemoehybrid")).layout.name == "rows"


def test_ids_that_cross_samples_are_found_however_little_they_change():
    model, table, ids = tiny_model("lfm2"), torch.nn.Embedding(VOCABULARY, 32), []
    model.model.bigrams = table
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: ids.append(args[0]))
    model.model.embedding_norm.register_forward_hook(lambda _, args, out: out + 1e-9 * table(ids[-1].roll(1, 1)))
    assert probe(model).layout.name == "rows"


def test_another_thread_gets_the_stock_convolution_during_a_pass():
    model, other, ids = tiny_model("lfm2"), tiny_model("lfm2"), torch.arange(3, 12)[None]
    expected, results = other(ids).logits, []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: results.append(other(ids).logits))
        thread.start()
        thread.join()

    stock = lfm2.causal_conv1d_fn
    snugpack.backward(model, random_rows(4))
    model.model.layers[0].conv.in_proj.register_forward_hook(meanwhile)
    snugpack.backward(model, random_rows(4))
    assert torch.equal(results[0], expected) and lfm2.causal_conv1d_fn is stock


@pytest.mark.parametrize("seed", range(20))
def test_blocks_give_each_token_its_whole_path_once_in_bounded_calls(seed):
    rng = np.random.default_rng(seed)
    forest = build_forest([TokenPath(rng.integers(2, size=rng.integers(1, 12))) for _ in range(12)])
    before, seen = {}, {}
    for call in cut_blocks(forest, stride=3, chunk=3, most_cells=7):
        rows = [[*(before[call.after[n]] if call.after else []), *row] for n, row in enumerate(call.tokens.tolist())]
        before |= zip(call.kept, rows, strict=False)
        for row, column in zip(*np.unravel_index(call.own, call.tokens.shape), strict=True):
            assert call.tokens[row, column] not in seen and call.tokens.size <= 7
            seen[call.tokens[row, column]] = rows[row][: len(rows[row]) - call.tokens.shape[1] + column + 1]
    assert all(seen[token] == path[: n + 1].tolist() for path in forest.places for n, token in enumerate(path))

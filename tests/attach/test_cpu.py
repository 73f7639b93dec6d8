import json
import os
import platform

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import snugpack
from snugpack import Packing
from snugpack.attach.cpu import products
from snugpack.attach.cpu.layers import cpu_kernels
from snugpack.commands.heap import Heap, prepare_process
from snugpack.recipe import read_recipe
from snugpack.tasks.base import find_task
from tests.oracle import distance, random_rows, stock_step, take_gradient, tiny_model
from tests.trainer.runs import arguments, packed_trainer

ALL = ["forward", "input", "weight"]
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture
def choices(monkeypatch, tmp_path):
    """Products of any size count, on a machine that has not been tried."""
    monkeypatch.setenv("SNUGPACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(products, "_LEAST_ROWS", 1)
    monkeypatch.setattr(products, "LEAST_WIDTH", 1)
    products.CHOICES.clear()
    yield products.CHOICES
    products.CHOICES.clear()


def kernels_in(model):
    with cpu_kernels(model):
        waiting, seen = [model(torch.tensor([[3, 4, 5]])).logits.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return {node.name().removesuffix("Backward") for node in seen}


def test_copies_of_llamas_layers_are_swapped_and_put_back_and_others_are_not(monkeypatch):
    model, rotary = tiny_model(), modeling_llama.apply_rotary_pos_emb
    ours = {"Linear", "RmsNorm", "Rotary"}
    for names in kernels_in(model), kernels_in(tiny_model("qwen3")):
        assert ours <= names and "SiluBackward0" not in names
    assert modeling_llama.apply_rotary_pos_emb is rotary and not any("forward" in vars(one) for one in model.modules())
    assert kernels_in(tiny_model("cohere")) & ours == {"Linear"}  # it turns neighbouring channels
    assert "RmsNorm" not in kernels_in(tiny_model("olmo2"))
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    names = kernels_in(model)
    assert "SiluBackward0" in names and "RmsNorm" not in names


@needs_onednn
@pytest.mark.parametrize("kind", ["biases", "tied", "LoRA", "checkpointing"])
def test_products_through_onednn_give_the_stock_step(choices, monkeypatch, kind):
    monkeypatch.setattr(products, "_trial", lambda: (ALL, True))
    model = tiny_model(attention_bias=kind == "biases", mlp_bias=kind == "biases", tie_word_embeddings=kind == "tied")
    if kind == "LoRA":
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    rows = [*random_rows(8), {"input_ids": [0, *range(3, 40)], "labels": [-100] * 36 + [5, 6]}]
    loss, gradient = stock_step(model, rows)
    if kind == "checkpointing":
        model.activation_checkpointing_enable()
    calls, onednn = [], products._onednn
    monkeypatch.setattr(products, "_onednn", lambda *args: calls.append(1) or onednn(*args))
    assert snugpack.backward(model, rows, packing=Packing(budget=60), scale=2).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), 2 * gradient) < 1e-5 and len(calls) > 100


def test_a_hook_on_a_weight_sees_the_gradient_of_every_pass():
    model = tiny_model()
    for weight in model.model.layers[0].mlp.up_proj.weight, model.model.embed_tokens.weight:
        weight.register_hook(lambda grad: 3 * grad)
    _, gradient = stock_step(model, random_rows(8))
    snugpack.backward(model, random_rows(8), packing=Packing(budget=40))
    assert distance(take_gradient(model), gradient) < 1e-5


@needs_onednn
def test_the_trial_takes_only_a_clear_gain_and_is_made_once_on_a_machine(choices, monkeypatch):
    times = iter([2, 1] * 5 + [1.1, 1] * 5 + [2, 1] * 5)
    monkeypatch.setattr(products, "_seconds", lambda work: next(times))
    state = torch.get_rng_state()
    assert products._choice() == ["forward", "weight"] and torch.equal(torch.get_rng_state(), state)
    choices.clear()
    assert products._choice() == ["forward", "weight"]


@needs_onednn
def test_a_resumed_run_repeats_the_unbroken_one_whatever_a_new_trial_would_say(choices, monkeypatch, tmp_path):
    def weights(verdict, **options):
        choices.clear()
        monkeypatch.setattr(products, "_trial", lambda: (verdict, False))
        trainer = packed_trainer(arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1))
        trainer.train(**options)
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()])

    unbroken = weights(ALL)
    assert torch.equal(weights([], resume_from_checkpoint=str(tmp_path / "checkpoint-1")), unbroken)
    assert list(json.loads((tmp_path / "checkpoint-2" / "snugpack.json").read_text())["onednn"].values()) == [ALL]


@pytest.mark.parametrize("own", [{}, {"DNNL_PRIMITIVE_CACHE_CAPACITY": "500"}, {"LRU_CACHE_CAPACITY": "8"}])
def test_the_command_bounds_the_caches_of_kernels_unless_the_user_has(own, monkeypatch):
    others = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    monkeypatch.setattr(os, "environ", others | own)
    prepare_process(find_task(read_recipe(["training.use_cpu=true"])))
    found = {name: value for name, value in os.environ.items() if name.endswith("CACHE_CAPACITY")}
    assert found == own if own else found["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == found["LRU_CACHE_CAPACITY"] == "64"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is looked after")
def test_freed_memory_is_kept_until_the_process_outgrows_a_step():
    def resident():
        return psutil.Process().memory_info().rss

    heap = Heap()
    with heap.kept("cpu"):
        heap.on_step_end()
        before = resident()
        torch.ones(before // 16)  # a quarter of it, in bytes
        held = resident()
        heap.on_step_end()
        assert held > 1.05 * before and resident() < held - before // 8

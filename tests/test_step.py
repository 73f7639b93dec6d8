import gc

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import snugpack
from snugpack import Packing, SnugpackError
from snugpack.attach import head, logits
from snugpack.data.padding import pad_rows
from snugpack.probe import probe
from tests.oracle import (
    PACKED,
    ROWS,
    VOCABULARY,
    awkward_rows,
    distance,
    stock_logprobs,
    stock_loss,
    stock_step,
    take_gradient,
    tiny_model,
)
from tests.test_keeping import counted


def assert_same_step(model, rows, packing=Packing()):  # noqa: B008
    loss, gradient = stock_step(model, rows, packing.weighting or "token")
    assert snugpack.backward(model, rows, packing=packing).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4


@pytest.mark.parametrize("name", [*PACKED, *ROWS])
def test_gradients_equal_those_of_one_sample_at_a_time(name, caplog):
    model = tiny_model(name).train(name != "phimoe")  # its router samples while training
    assert_same_step(model, awkward_rows(), Packing(mode="tree", budget=70))
    assert_same_step(model, awkward_rows(), Packing(mode="flat"))
    assert probe(model).layout.name == ("rows" if name in ROWS else "forest") and "cannot be packed" not in caplog.text
    assert probe(model).head.transform is not None


@pytest.mark.parametrize("weighting", ["token", "sample"])
@pytest.mark.parametrize("mode", ["auto", "tree", "flat", "off"])
@pytest.mark.parametrize("budget", [39, None])
def test_every_mode_budget_and_weighting_gives_the_same_step(mode, weighting, budget):
    assert_same_step(
        tiny_model(attention="sdpa"), awkward_rows(1), Packing(mode=mode, budget=budget, weighting=weighting)
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_long_runs_and_many_chunks_of_logits_stay_exact(name):
    stem = np.random.default_rng(0).integers(3, VOCABULARY, 480).tolist()
    rows = [{"input_ids": stem}, {"input_ids": stem[:210] + stem[:250]}, {"input_ids": stem[::-1]}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits, "chunk_rows", lambda *_: 100)
        assert_same_step(tiny_model(name), rows)


@pytest.mark.parametrize("mode", ["auto", "flat", "off"])
def test_a_step_without_supervised_tokens_has_zero_loss_and_zero_gradient(mode):
    model = tiny_model()
    rows = [{"input_ids": [5, 6, 7], "labels": [-100] * 3}, {"input_ids": [9]}]
    assert snugpack.backward(model, rows, packing=Packing(mode=mode)).item() == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_a_head_that_is_not_just_scaled_or_capped_is_left_to_the_model():
    model = tiny_model()
    bias = torch.randn(VOCABULARY)
    model.register_forward_hook(
        lambda module, args, output: type(output)(loss=output.loss, logits=output.logits + bias)
    )
    assert probe(model).head.transform is None
    assert_same_step(model, awkward_rows())


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_lora_is_exact(targets, name):
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    assert_same_step(get_peft_model(tiny_model(name), config), awkward_rows())


def test_a_routers_balancing_loss_is_that_of_the_step_as_one_batch():
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batch = pad_rows(awkward_rows())
    expected = model(**batch).loss
    expected.backward()
    gradient = take_gradient(model)
    assert snugpack.backward(model, batch).item() == pytest.approx(expected.item(), rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4


def test_the_model_is_stock_again_afterwards():
    model = tiny_model(attention="sdpa")
    prompt = torch.tensor([[5, 6, 7]])
    before = model.generate(prompt, max_new_tokens=5)
    snugpack.backward(model, awkward_rows())
    torch.cat(snugpack.logprobs(model, awkward_rows())).sum().backward()
    gc.collect()
    assert model.config._attn_implementation == "sdpa"
    assert not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())
    assert torch.equal(model.generate(prompt, max_new_tokens=5), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_close_to_float32_as_the_stock_model_is(dtype):
    model, rows = tiny_model(attention="sdpa"), awkward_rows()
    _, exact = stock_step(model, rows)
    with torch.autocast("cpu", dtype):
        loss = stock_loss(model, rows)
    loss.backward()
    stock = take_gradient(model)
    with torch.autocast("cpu", dtype):
        snugpack.backward(model, rows, scale=64.0)
        assert probe(model).layout.obstacle is None
    assert distance(take_gradient(model) / 64, exact) < 1.5 * distance(stock, exact)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_logprobs_stay_exact_when_backward_comes_later(name, reentrant, monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 7)
    model, rows = tiny_model(name).train(), awkward_rows()

    def own_loss(values):
        return sum((index + 1) * value.exp().sum() + value.sum().sin() for index, value in enumerate(values))

    expected = [stock_logprobs(model, row) for row in rows]
    own_loss(expected).backward()
    gradient = take_gradient(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    actual = snugpack.logprobs(model, rows[:4], packing=Packing(budget=40)) + snugpack.logprobs(model, rows[4:])
    torch.testing.assert_close(stock_logprobs(model, rows[0]), expected[0])  # a stock call in between stays stock
    gc.collect()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    own_loss(actual).backward()
    assert distance(take_gradient(model), gradient) < 1e-4


def test_a_shared_prefix_is_computed_once():
    model = tiny_model()
    rows = [{"input_ids": [3, 4, 5, 6, branch, leaf, 9]} for branch in (10, 11) for leaf in (20, 21)]
    with counted(model) as seen:
        snugpack.logprobs(model, rows)
    assert seen == [4 + 2 + 4]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"input_ids": [5] * 4}, {"input_ids": [5] * 30}], "Sample 1 has 30 tokens, over packing.budget=20"),
        ([{"input_ids": [5, 6], "labels": [5]}], "2 input_ids but 1 labels"),
        ([{"text": "hello"}], "no input_ids, only text"),
        ([{"input_ids": [5, 6, 500]}], "outside the model's vocabulary"),
        ([{"input_ids": [5, 6], "labels": [5, -1]}], "outside the model's vocabulary"),
        ([{"input_ids": [5, 6], "inputs_embeds": [1.0]}], "inputs_embeds"),
        ([{"input_ids": [5, 6], "position_ids": [3, 4]}], "position_ids must count"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(SnugpackError, match=message):
        snugpack.backward(tiny_model(), rows, packing=Packing(budget=20))


def test_virtual_tokens_are_refused():
    model = get_peft_model(tiny_model(), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    with pytest.raises(SnugpackError, match="PromptTuningConfig"):
        snugpack.backward(model, awkward_rows())

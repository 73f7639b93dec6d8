import pytest
import torch

import snugpack
from snugpack.attach.probe import probe
from snugpack.attention.rule import Unpackable, read_rule
from tests.oracle import PACKED, ROWS, awkward_rows, distance, stock_step, take_gradient, tiny_model


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "mixtral", "roberta", "lfm2", "qwen3_next", "granitemoehybrid", *ROWS]
)
def test_half_precision_and_small_weights_do_not_change_the_verdict(name):
    layout = probe(tiny_model(name, spread=0).bfloat16())
    assert layout.name == ("forest" if name in PACKED else "rows")
    assert getattr(layout, "counts_after", None) == (1 if name == "roberta" else None)


def test_a_leak_far_below_rounding_is_found():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + 1e-20 * out.cumsum(1))
    assert "crosses" in probe(model).obstacle


def test_a_scale_that_shows_only_in_long_passes_is_found():
    assert "count tokens" in probe(tiny_model("llama4_text", attn_temperature_tuning=True)).obstacle


def test_an_unknown_argument_to_attention_is_not_ignored():
    model = tiny_model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {**kwargs, "position_bias": torch.zeros(1)}), with_kwargs=True
    )
    assert "position_bias" in probe(model).obstacle


def test_an_unknown_mask_is_not_mistaken_for_a_window():
    with pytest.raises(Unpackable):
        read_rule(lambda batch, head, q, k: (k <= q) & ((q - k < 64) | (k == 0)), 64)


def test_probing_leaves_modes_and_random_state_alone():
    model = tiny_model("gpt2", resid_pdrop=0.5).train()
    model.transformer.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    snugpack.logprobs(model, [])
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_model_whose_own_loss_differs_is_named(name, caplog):
    snugpack.backward(tiny_model(name), awkward_rows())
    assert ("own loss is not next-token" in caplog.text) == (name == "bart")


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*PACKED, "bloom"])
def test_cuda_gradients_equal_those_of_one_sample_at_a_time(name):
    model = tiny_model(name).cuda().eval()
    loss, gradient = stock_step(model, awkward_rows())
    assert snugpack.backward(model, awkward_rows()).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4
    assert getattr(probe(model), "varlen", False) == (name in PACKED)

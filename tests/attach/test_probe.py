import pytest
import torch

import snugpack
from snugpack.attention.kernels import card_kernels
from snugpack.attention.rule import Unpackable, read_rule
from snugpack.probe import probe
from tests.cuda.cards import on_cards
from tests.oracle import PACKED, ROWS, awkward_rows, distance, stock_step, take_gradient, tiny_model


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "mixtral", "roberta", "lfm2", "qwen3_next", "granitemoehybrid", *ROWS]
)
def test_half_precision_and_small_weights_do_not_change_the_verdict(name):
    layout = probe(tiny_model(name, spread=0).bfloat16()).layout
    assert layout.name == ("forest" if name in PACKED else "rows")
    assert getattr(layout, "counts_after", None) == (1 if name == "roberta" else None)


def test_a_leak_far_below_rounding_is_found():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + 1e-20 * out.cumsum(1))
    assert "crosses" in probe(model).layout.obstacle


def test_a_scale_that_shows_only_in_long_passes_is_found():
    assert "count tokens" in probe(tiny_model("llama4_text", attn_temperature_tuning=True)).layout.obstacle


def test_an_unknown_argument_to_attention_is_not_ignored():
    model = tiny_model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {**kwargs, "position_bias": torch.zeros(1)}), with_kwargs=True
    )
    assert "position_bias" in probe(model).layout.obstacle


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


@pytest.mark.parametrize(("name", "own_loss"), [("llama", "cross-entropy"), ("bart", "unshifted")])
def test_a_models_own_loss_is_known(name, own_loss):
    assert probe(tiny_model(name)).head.own_loss == own_loss


def test_a_model_whose_own_loss_has_other_terms_is_named(caplog):
    model = tiny_model()
    stock = model.loss_function
    model.loss_function = lambda logits, **others: stock(logits, **others) + logits.square().mean()
    snugpack.backward(model, awkward_rows())
    assert "own loss is not next-token" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tolerance_follows_the_models_own_rounding(dtype):
    """Logits far from zero, as GPT-2's are, have coarse steps. A model with fine ones may not be 5% off."""
    coarse, fine = tiny_model("gpt2").to(dtype), tiny_model(spread=0.02).to(dtype)
    coarse.lm_head.bias = torch.nn.Parameter(torch.full([97], 1 / torch.finfo(dtype).eps, dtype=dtype))
    for model, error in (coarse, 0.1), (fine, 0.05):

        def disturb(module, args, out, error=error):
            packed = out.shape[0] == 1 and out.shape[1] > 20
            return out + packed * error * 2**0.5 * torch.arange(out.shape[-1]).sin().to(out.dtype)

        norm = model.transformer.ln_f if model is coarse else model.model.norm
        norm.register_forward_hook(disturb)
    assert probe(coarse).layout.name == "forest"
    assert "differ" in probe(fine).layout.obstacle


@pytest.mark.cuda(brief=3)
@pytest.mark.parametrize(
    ("card", "name"), on_cards(dict.fromkeys(["lfm2", "bloom", "mistral", *PACKED])), indirect=["card"]
)
def test_cuda_gradients_equal_those_of_one_sample_at_a_time(card, name):
    model = tiny_model(name, experts_implementation="eager").cuda().eval()
    loss, gradient = stock_step(model, awkward_rows())
    assert snugpack.backward(model, awkward_rows()).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), gradient) < 1e-4
    layout = probe(model).layout
    assert bool(getattr(layout, "varlen", ())) == (name not in ("bloom", "gemma2", "gpt_oss"))


@pytest.mark.cuda(brief=2)
@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_with_a_bad_backward_leaves_its_layers_to_the_next(fault, monkeypatch, caplog):
    best, *others = card_kernels(torch.device("cuda", 0))
    backward = type(best).backward

    def bad(*args, **options):
        if fault == "raises":
            raise RuntimeError("too much shared memory")
        q, k, v = backward(*args, **options)
        return q, k * 1.01, v

    monkeypatch.setattr(type(best), "backward", bad)
    assert probe(tiny_model(attention="sdpa").half().cuda()).layout.varlen == tuple(others)
    assert f"Not using this card's {best.name}" in caplog.text

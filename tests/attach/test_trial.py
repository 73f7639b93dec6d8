"""No probe or trial pass leaves a trace on the model."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import snugpack
from tests.oracle import distance, random_rows, stock_step, take_gradient, tiny_model
from tests.trainer.runs import arguments, packed_trainer, padding_collator


def call_packed(model):
    with snugpack.packed(model):
        model(**padding_collator(random_rows(6)))


PROBES = [call_packed, lambda model: snugpack.logprobs(model, random_rows(6))]


@pytest.mark.parametrize(("use", "name"), [(PROBES[0], "llama"), (PROBES[1], "lfm2")])
def test_4_bit_weights_are_not_repacked_for_inference(use, name, tmp_path):
    """bitsandbytes does that on CPUs with AVX512-BF16, which its flag stands in for."""
    tiny_model(name, hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantised, device_map="cpu")
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()
    layers = [module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    _, gradient = stock_step(model, random_rows(6))
    use(model)
    packed_trainer(arguments(tmp_path), model=model).evaluate(random_rows(2))
    assert layers and all(layer.support_avx512bf16_for_cpu for layer in layers)
    assert not any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)
    snugpack.backward(model.train(), random_rows(6))
    assert distance(take_gradient(model), gradient) < 1e-4


@pytest.mark.parametrize("use", PROBES)
def test_a_layer_that_switches_kernels_in_train_is_never_switched(use):
    model, switches = tiny_model().train(), []
    model.model.norm.train = switches.append
    use(model)
    assert not switches and all(module.training for module in model.modules())


def test_buffers_count_only_the_real_passes(tmp_path):
    model = tiny_model()
    model.model.norm.register_buffer("calls", torch.zeros(()))
    model.model.norm.register_forward_pre_hook(lambda module, args: module.calls.add_(1) and None)
    packed_trainer(arguments(tmp_path, max_steps=1), model=model).train()
    assert model.model.norm.calls == 1


def test_rotary_frequencies_that_have_grown_stay_so():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=20)
    model(torch.full((1, 90), 5))
    rotary = model.model.rotary_emb
    before = rotary.inv_freq.clone(), int(rotary.max_seq_len_cached)
    snugpack.logprobs(model, [])
    assert torch.equal(rotary.inv_freq, before[0]) and rotary.max_seq_len_cached == before[1]

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from snugpack import models
from snugpack.errors import SnugpackError
from snugpack.notices import notice_scope
from snugpack.probe.miniature import miniature
from snugpack.settings.model import Lora
from tests.oracle import tiny_model
from tests.words import figures, model_folder, questions, write_rows

IDS = torch.arange(10, 19)[None]
USUAL = ["q_proj", "gate_proj", "up_proj", "down_proj"]


def trained_shapes(model):
    return [(name, parameter.shape) for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon", "qwen3_moe", "gpt_oss"])
def test_the_default_is_pefts_all_linear_where_that_works(name):
    stock = get_peft_model(tiny_model(name), LoraConfig(r=2, target_modules="all-linear"))
    assert trained_shapes(models.add_lora(tiny_model(name), Lora(rank=2))) == trained_shapes(stock)


@pytest.mark.parametrize(("name", "layer"), [("nemotron_h", "out_proj"), ("deepseek_v4", "o_a_proj")])
def test_the_default_names_the_layers_that_peft_cannot_adapt_and_trains_the_rest(name, layer, tmp_path):
    base = miniature(name).eval()
    with notice_scope() as said:
        model = models.add_lora(copy.deepcopy(base), Lora(rank=2))
    assert f"{layer} in this model, so those layers stay frozen" in said[0]
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path)
    logits, before = model(IDS, use_cache=False).logits, base(IDS, use_cache=False).logits
    assert not torch.allclose(logits, before, atol=1e-3)
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path)(IDS, use_cache=False).logits, logits)
    with pytest.raises(SnugpackError, match=f"cannot adapt {layer}"):
        models.add_lora(miniature(name), Lora(rank=2, targets=[layer]))


def test_the_usual_targets_train_fused_experts(tmp_path):
    base, out = model_folder(tmp_path / "base", "qwen3_moe"), tmp_path / "out"
    words = f"model.name={base}", f"data.train={write_rows(tmp_path / 'rows.jsonl', questions(4))}"
    words += "model.lora.rank=2", f"model.lora.targets={','.join(USUAL)}", "training.use_cpu=true"
    assert figures("verify", *words)["exact"]
    figures("train", *words, "model.lora.merge=true", "training.max_steps=1", f"training.output_dir={out}")
    experts = {key: one for key, one in load_file(out / "adapter_model.safetensors").items() if "experts" in key}
    assert len(experts) == 8 and all(one.any() for one in experts.values())  # A and B of two tensors in two layers
    ranks = sorted(len(one) for key, one in experts.items() if "lora_A" in key)
    assert ranks == [4 * 2, 4 * 2, 4 * 4, 4 * 4]  # four experts, with twice the rank for gate and up together
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out / "merged")(IDS).logits, adapted(IDS).logits)


def test_frozen_experts_are_named_with_targets_that_reach_them():
    with notice_scope() as said:
        models.add_lora(tiny_model("gpt_oss"), Lora(rank=2))
    assert "stay frozen. To adapt them, name experts.gate_up_proj,experts.down_proj in" in said[0]
    with notice_scope() as said:
        model = models.add_lora(
            tiny_model("gpt_oss"), Lora(rank=2, targets=["experts.gate_up_proj", "experts.down_proj"])
        )
    assert len(model.targeted_parameter_names) == 4 and not said


@pytest.mark.parametrize(("target", "reason"), [("up_proj", "Name both"), ("mlp.q_proj", "no layer called mlp.q_proj")])
def test_a_target_that_would_adapt_nothing_is_refused(target, reason):
    with pytest.raises(SnugpackError, match=reason):
        models.add_lora(tiny_model("qwen3_moe"), Lora(rank=2, targets=["v_proj", target]))

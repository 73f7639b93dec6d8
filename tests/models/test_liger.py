"""Liger needs a card, so a stand-in takes its place. That too gives experts a forward which reads their weights."""

import sys
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType

import pytest
import torch
from peft import LoraConfig, get_peft_model

from snugpack import SnugpackError
from snugpack.models import liger
from tests.oracle import tiny_model
from tests.trainer.runs import arguments, packed_trainer
from tests.words import command, model_folder


@pytest.fixture
def install(monkeypatch):
    def install(version, apply=None):
        for name in "liger_kernel", "liger_kernel.transformers":
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            module.__spec__, module._apply_liger_kernel_to_instance = ModuleSpec(name, None), apply
        monkeypatch.setattr("transformers.integrations.liger.is_liger_kernel_available", lambda: True)
        monkeypatch.setattr(liger, "version", lambda name: version)

    return install


@pytest.mark.parametrize("adapted", [False, True])
def test_experts_under_a_lora_keep_their_forward(adapted, install, tmp_path):
    model, applied = tiny_model("qwen3_moe"), []
    forward = type(model.model.layers[0].mlp.experts).forward

    def apply(model, swiglu=True, **others):
        applied.append(swiglu)
        for layer in model.model.layers if swiglu else ():
            layer.mlp.experts.forward = MethodType(forward, layer.mlp.experts)

    install("0.8.7", apply)
    if adapted:
        model = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]))
    trainer = packed_trainer(arguments(tmp_path, max_steps=1, use_liger_kernel=True), model=model)
    trainer.train()
    assert applied == [not adapted] and trainer.args.liger_kernel_config is None


def test_an_old_version_is_left_out_or_refused(install, tmp_path, caplog):
    install("0.7.0")
    assert liger.has_liger()
    install("0.6.5")
    assert not liger.has_liger() and "Liger 0.6.5 does not work" in caplog.text
    with pytest.raises(SnugpackError, match=r"Liger 0\.6\.5"):
        packed_trainer(arguments(tmp_path, use_liger_kernel=True)).train()


def test_verify_finds_a_wrong_gradient_in_ligers_kernels(install, tmp_path):
    def apply(model, **options):
        model.model.norm.register_forward_hook(lambda module, args, out: torch.lerp(out.detach(), out, 1.01))

    install("0.8.7", apply)
    result = command("verify", f"model.name={model_folder(tmp_path)}", "training.use_liger_kernel=true", "--json")
    assert result.exit_code == 1 and '"exact": false' in result.stdout and "Liger" in result.stdout

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from snugpack import models
from snugpack.models import loading, training
from snugpack.models.multimodal import in_towers, towers
from snugpack.settings.model import Model
from tests.words import figures, questions, refusal, small_tokenizer, write_rows

IDS = torch.arange(10, 19)[None]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 320, "num_key_value_heads": 2, "head_dim": 8}
VISION = {**SIZES, "depth": 1, "num_heads": 2, "out_hidden_size": 16, "image_size": 32, "patch_size": 2}
PROCESSOR = {"preprocessor_config.json": '{"size": 7}', "processor_config.json": '{"patch_size": 3}'}
WORDS = "model.name=base", "data.train=rows.jsonl", "training.use_cpu=true", "training.learning_rate=0.01"
STEPS = "training.max_steps=2", "training.save_steps=1", "training.per_device_train_batch_size=2", "packing.budget=256"
STEPS += ("packing.mode=off",)
LORA = ("model.lora.rank=2",)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", questions(4))


def tiny_multimodal(name):
    torch.manual_seed(0)
    text = TEXT | ({"layer_types": ["full_attention"]} if name == "qwen3_5" else {})
    config = AutoConfig.for_model(name, text_config=text, vision_config=dict(VISION))
    return AutoModelForImageTextToText.from_config(config)


def save_base(name):
    tiny_multimodal(name).save_pretrained("base")
    small_tokenizer().save_pretrained("base")
    for file, content in PROCESSOR.items():
        Path("base", file).write_text(content)
    if name == "qwen3_5":  # as published, with a head that transformers does not load
        save_file(tensors("base") | {"mtp.fc.weight": torch.randn(3, 3)}, "base/model.safetensors", {"format": "pt"})


def tensors(folder):
    return {name: one for file in Path(folder).glob("*.safetensors") for name, one in load_file(file).items()}


def train(out, *more):
    return figures("train", *WORDS, *STEPS, f"training.output_dir={out}", *more)


def assert_has_processor(folder):
    assert {file: Path(folder, file).read_text() for file in PROCESSOR} == PROCESSOR


def assert_whole(folder):
    before, after = tensors("base"), tensors(folder)
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert AutoConfig.from_pretrained(folder).architectures == AutoConfig.from_pretrained("base").architectures
    assert_has_processor(folder)
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", ["mistral3", "qwen3_vl", "llava"])
def test_towers_are_what_a_text_call_does_not_reach(name):
    model = tiny_multimodal(name)
    model(input_ids=IDS, use_cache=False).logits.sum().backward()
    found = towers(model)
    assert found and all(in_towers(name, found) == (one.grad is None) for name, one in model.named_parameters())


@pytest.mark.parametrize("name", ["qwen3_5", "llava"])
def test_full_training_saves_the_whole_checkpoint_and_resumes_from_it(name):
    save_base(name)
    train("out", "training.weight_decay=0.1")
    assert_whole("out")
    assert_whole("out/checkpoint-1")
    train("again", "training.weight_decay=0.1", "training.resume_from_checkpoint=out/checkpoint-1")
    torch.testing.assert_close(tensors("again"), tensors("out"))


def test_the_best_checkpoint_is_loaded_although_its_tensors_have_other_names():
    save_base("llava")
    worst = "load_best_model_at_end=true greater_is_better=true eval_strategy=steps eval_steps=1"
    train("out", "data.eval=rows.jsonl", *(f"training.{word}" for word in worst.split()))
    assert json.loads(Path("out/trainer_state.json").read_text())["best_global_step"] == 1
    torch.testing.assert_close(tensors("out"), tensors("out/checkpoint-1"))


@pytest.mark.parametrize(("name", "more"), [("qwen3_5", ()), ("mistral3", ("model.lora.targets=q_proj",))])
def test_a_lora_leaves_the_towers_alone_and_merges_into_the_whole_checkpoint(name, more):
    save_base(name)
    train("out", *LORA, *more, "model.lora.merge=true")
    assert_has_processor("out")
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained("base"), "out")
    assert all("language_model" in layer for layer in stock.targeted_module_names)
    torch.testing.assert_close(assert_whole("out/merged")(IDS).logits, stock(IDS).logits)


def test_verify_and_generate_take_a_multimodal_checkpoint():
    save_base("llava")
    assert figures("verify", *WORDS)["exact"]
    answer = figures("generate", *WORDS[:1], "prompt=hello", "data.chat=false", "generate.max_new_tokens=3")
    ids = small_tokenizer()("hello", return_tensors="pt").input_ids
    expected = AutoModelForImageTextToText.from_pretrained("base").generate(ids, max_new_tokens=3)[0, ids.shape[1] :]
    assert answer["completion"] == small_tokenizer().decode(expected)
    assert "language model has no layer called fc1" in refusal("verify", *WORDS, *LORA, "model.lora.targets=fc1")


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_an_adapter_of_the_text_only_class_gives_the_same_logits(targets):
    save_base("qwen3_5")
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    old = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).eval()
    old.save_pretrained("old")
    model = models.load_for_inference(Model(name="old"), "cpu")
    assert type(model.get_base_model()).__name__ == "Qwen3_5ForConditionalGeneration"
    torch.testing.assert_close(model(IDS).logits, old(IDS).logits)
    model.save_pretrained("new")
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained("base"), "new")
    torch.testing.assert_close(stock(IDS).logits, old(IDS).logits)


@pytest.mark.parametrize("more", [(), LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_run_that_began_with_the_causal_class_and_nothing_frozen_resumes(name, more, monkeypatch):
    """Release 0.1.0 ran so. That class has no tower for Qwen3.5, and has one for Gemma 3."""
    save_base(name)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "is_multimodal", lambda config: False)
        patch.setattr(training, "towers", lambda model: [])
        train("out", *more)
    train("again", *more, "training.resume_from_checkpoint=out/checkpoint-1")
    torch.testing.assert_close(tensors("again"), tensors("out"))

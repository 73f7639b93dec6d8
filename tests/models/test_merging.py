"""A merged folder is its base's with new weights. The oracle is PEFT's adapter on the stock model."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2VLConfig, Qwen2VLForConditionalGeneration

from snugpack.models import shards
from snugpack.models.base_weights import BaseWeights
from tests.oracle import tiny_model
from tests.words import command, figures, model_folder, questions, refusal, small_tokenizer, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:fan_in_fan_out")

IDS = torch.tensor([[1, 2, 40, 41, 3, 2, 50, 3]])
stock = AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapt(scale=1.0, config=None, load=stock, **options):
    """Save a random adapter of the model in ``base``, and return its logits."""
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    adapted = get_peft_model(load(str(Path("base").absolute()), dtype="float32"), config or LoraConfig(**options))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if weight.requires_grad and "lora_A" not in name:
                weight += 0.05 * scale * torch.randn_like(weight)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    return adapted.eval()(input_ids=IDS).logits


def tensors(folder):
    return {name: one for file in Path(folder).glob("*.safetensors") for name, one in load_file(file).items()}


def fields(path):
    return json.loads(Path(path).read_text())


def change(path, **changes):
    Path(path).write_text(json.dumps(fields(path) | changes))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "granitemoehybrid", "lfm2"])
def test_the_tensors_keep_their_names_and_files_and_give_the_adapters_logits(name):
    tiny_model(name).save_pretrained("base", max_shard_size="20KB")
    targets = {"granitemoehybrid": ["q_proj", "in_proj"], "lfm2": ["q_proj", "w1"]}.get(name, "all-linear")
    expected = adapt(target_modules=targets)
    figures("merge", "model.name=adapter")
    torch.testing.assert_close(stock("adapter/merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(stock("base")(IDS).logits, expected, atol=1e-3)
    assert tensors("adapter/merged").keys() == tensors("base").keys()
    assert len(list(Path("adapter/merged").glob("*.safetensors"))) > 1
    assert fields("adapter/merged/config.json") == fields("base/config.json")


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"bias": "all"},
        {"lora_bias": True, "target_modules": ["q_proj"]},
        {"config": IA3Config(task_type="CAUSAL_LM")},
    ],
)
def test_other_kinds_of_adapter_merge(options):
    model_folder(Path("base"), "qwen2")
    expected = adapt(**options)
    figures("merge", "model.name=adapter")
    torch.testing.assert_close(stock("adapter/merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_no_more_than_one_layers_weights_are_read_at_a_time_and_large_shards_are_split(monkeypatch):
    model_folder(Path("base"))
    expected, read, stock_read = adapt(), [], BaseWeights._read
    monkeypatch.setattr(BaseWeights, "_read", lambda self, names: read.append(len(names)) or stock_read(self, names))
    monkeypatch.setattr(shards, "LARGEST_SHARD", 45_000)
    figures("merge", "model.name=adapter")
    sizes = [
        sum(one.nbytes for one in load_file(file).values()) for file in Path().glob("adapter/merged/*.safetensors")
    ]
    assert max(read) == 1 and len(sizes) > 2 and max(sizes) <= 45_000
    torch.testing.assert_close(stock("adapter/merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("own", ["bfloat16", "float16"])
@pytest.mark.parametrize(("scale", "is_kept"), [(1, True), (1e-4, False)])
def test_the_dtype_is_the_bases_only_if_that_keeps_the_update(own, scale, is_kept):
    tiny_model("llama").to(getattr(torch, own)).save_pretrained("base")
    adapt(scale)
    result = figures("merge", "model.name=adapter")
    merged, base = stock("adapter/merged"), stock("base", dtype="float32").state_dict()
    assert result["dtype"] == (own if is_kept else "float32") == str(merged.dtype).removeprefix("torch.")
    exact = PeftModel.from_pretrained(stock("base", dtype="float32"), "adapter").merge_and_unload().state_dict()
    error, update = (
        torch.cat([(one[name].float() - exact[name]).flatten() for name in base]).norm().item()
        for one in (merged.state_dict(), base)
    )
    assert error < 0.1 * update and result["update_kept"] == pytest.approx(1 - error / update, abs=0.02)


def test_a_dtype_that_is_asked_for_is_written_and_its_loss_is_told():
    tiny_model("llama").bfloat16().save_pretrained("base")
    adapt(1e-4)
    said = command("merge", "model.name=adapter", "model.config.dtype=bfloat16").stderr
    assert re.search(r"bfloat16 keeps only \d+% of what was trained", said)
    assert stock("adapter/merged").dtype == torch.bfloat16


def test_a_large_change_to_one_tensor_does_not_hide_that_the_others_are_lost():
    tiny_model("llama").bfloat16().save_pretrained("base")
    adapt(1e-4, modules_to_save=["lm_head"])
    saved = load_file("adapter/adapter_model.safetensors")
    save_file({name: one + ("lm_head" in name) for name, one in saved.items()}, "adapter/adapter_model.safetensors")
    assert figures("merge", "model.name=adapter")["dtype"] == "float32"


@pytest.mark.parametrize("how", ["merged", "whole", "whole and large"])
def test_the_result_has_its_bases_other_files_and_tensors_and_spelling(how, monkeypatch):
    model_folder(Path("base"), "granitemoehybrid")
    change("base/config.json", layer_types=["mamba", "attention"], publishers_own=1)
    change("base/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", added_tokens_decoder={})
    extra = {"mtp.layers.0.weight": torch.ones(3, dtype=torch.bfloat16)}
    save_file(load_file("base/model.safetensors") | extra, "base/model.safetensors", metadata={"format": "pt"})
    for name in "tokenizer.model", "LICENSE", "README.md", "pytorch_model.bin", "rows.jsonl", "results.json":
        Path("base", name).write_text("{}")
    write_rows(Path("rows.jsonl"), questions(4))
    if how == "whole and large":
        monkeypatch.setattr(shards, "LARGEST_SHARD", 1000)
    lora = ["model.lora.rank=2", "model.lora.merge=true"] if how == "merged" else []
    words = "model.name=base", "data.train=rows.jsonl", "training.max_steps=1", "training.output_dir=out"
    figures("train", *words, *lora, "training.use_cpu=true")
    folder = Path("out/merged" if lora else "out")
    assert tensors(folder).keys() == tensors("base").keys()
    torch.testing.assert_close(tensors(folder)["mtp.layers.0.weight"], extra["mtp.layers.0.weight"])
    assert (folder / "model.safetensors").exists() == (how != "whole and large")
    assert fields(folder / "config.json") == fields("base/config.json")
    own = {"snugpack_prompt": {"format": 1, "chat": True}}
    assert fields(folder / "tokenizer_config.json") == fields("base/tokenizer_config.json") | own
    names = {path.name for path in folder.iterdir()}
    assert names >= {"tokenizer.model", "LICENSE"} and not names & {"README.md", "pytorch_model.bin", "rows.jsonl"}
    assert stock(folder)(IDS).logits.isfinite().all()


def test_a_new_template_replaces_the_one_in_an_older_tokenizers_configuration():
    model_folder(Path("base"), template=None)
    change("base/tokenizer_config.json", chat_template="{{ messages[0].content }}")
    adapt()
    small_tokenizer().save_pretrained("adapter")
    figures("merge", "model.name=adapter")
    template = small_tokenizer().chat_template
    assert AutoTokenizer.from_pretrained("adapter/merged").chat_template == template
    assert fields("adapter/merged/tokenizer_config.json")["chat_template"] == template


def test_a_head_that_is_stored_beside_its_tied_embeddings_follows_them():
    model_folder(Path("base"), tie_word_embeddings=True)
    stored = load_file("base/model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    save_file(stored, "base/model.safetensors", metadata={"format": "pt"})
    expected = adapt(trainable_token_indices=[3])
    figures("merge", "model.name=adapter")
    merged = tensors("adapter/merged")
    assert torch.equal(merged["lm_head.weight"], merged["model.embed_tokens.weight"])
    torch.testing.assert_close(stock("adapter/merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("targets", [["q_proj", "qkv"], r"model\.layers\..*q_proj|visual\..*qkv"])
def test_an_adapter_under_older_layer_names_merges(targets):
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 0, "bos_token_id": None}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    load = Qwen2VLForConditionalGeneration.from_pretrained
    Qwen2VLForConditionalGeneration(Qwen2VLConfig(text_config=text, vision_config=vision)).save_pretrained("base")
    adapt(load=load, target_modules=["q_proj", "qkv"], rank_pattern={"layers.1.self_attn.q_proj": 3})
    expected = PeftModel.from_pretrained(load("base"), "adapter").merge_and_unload().state_dict()
    file = "adapter/adapter_model.safetensors"
    older = {
        name.replace("language_model.", "").replace("model.model.visual", "model.visual"): one.clone()
        for name, one in load_file(file).items()
    }
    save_file(older, file)
    change("adapter/adapter_config.json", target_modules=targets)
    figures("merge", "model.name=adapter")
    torch.testing.assert_close(load("adapter/merged").state_dict(), expected)


@pytest.mark.parametrize(("fault", "message"), [("nan", "NaN or infinite"), ("lack", "holds model.norm.weight")])
def test_a_merge_that_cannot_be_right_stops_and_touches_nothing(fault, message):
    model_folder(Path("base"))
    adapt(float("nan") if fault == "nan" else 1)
    if fault == "lack":
        stored = load_file("base/model.safetensors")
        save_file(
            {name: one.clone() for name, one in stored.items() if name != "model.norm.weight"}, "base/model.safetensors"
        )
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert message in refusal("merge", "model.name=adapter")
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert not Path("adapter/merged").exists()
    if fault == "lack":
        assert "lacks weights" in refusal("generate", "model.name=base", "prompt=hello")

"""What a run saves, loaded by stock transformers and PEFT."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.oracle import tiny_model
from tests.words import command, figures, logged, model_folder, refusal, small_tokenizer, write_rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:Model has `tie_word_embeddings", "ignore:Setting `save_embedding", "ignore:Found unexpected adapter keys"
)

IDS, STOP = torch.tensor([[1, 2, 40, 41, 3, 2, 50, 3]]), 3
ASKED = [{"role": "user", "content": "hello"}]
LORA = "model.lora.rank=4"
stock = AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats("yes")


def write_chats(answer):
    write_rows(Path("rows.jsonl"), [{"messages": [*ASKED, {"role": "assistant", "content": answer}]}] * 2)


def words(model, out, *more):
    usual = "data.train=rows.jsonl", "training.max_steps=2", "training.learning_rate=0.02", "training.use_cpu=true"
    usual += ("generate.before_and_after=0",)
    return "train", f"model.name={model}", f"training.output_dir={out}", "packing.budget=64", *usual, *more


def train(*given):
    result = command(*words(*given))
    assert result.exit_code == 0, result.stderr
    return result.stderr


def greedy(model, folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**asked, max_new_tokens=8, **options)[0, asked["input_ids"].shape[1] :])


def adapter_config(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def unlearnt_base(tied):
    """As in base models, the stop token shares its row with others that pretraining never saw."""
    model = stock(model_folder(Path("base"), tie_word_embeddings=tied))
    with torch.no_grad():
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            layer.weight[[2, STOP]] = layer.weight[300].clone()
    model.save_pretrained("base")


def test_stock_generate_stops_at_the_end_of_the_turn_in_the_result_and_its_checkpoints():
    model_folder(Path("base"))
    Path("base/generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6}')  # which stock cannot save
    train("base", "out", "training.max_steps=20")
    for folder in "out", "out/checkpoint-20":
        assert greedy(model := stock(folder), folder) == "yes<|stop|>"
        assert model.generation_config.eos_token_id == [0, STOP] and model.config.use_cache


@pytest.mark.parametrize("tied", [True, False])
def test_a_lora_learns_an_end_token_that_its_base_never_saw(tied):
    unlearnt_base(tied)
    assert "never learnt <|stop|>" in train("base", "out", LORA, "training.max_steps=30")
    settings = GenerationConfig.from_pretrained("out")
    for model in stock("out"), AutoPeftModelForCausalLM.from_pretrained("out"):
        assert greedy(model, "out", generation_config=settings) == "yes<|stop|>"
    assert figures("merge", "model.name=out")["merged"] == str(Path("out/merged"))
    assert greedy(merged := stock("out/merged"), "out/merged") == "yes<|stop|>"
    assert merged.config.tie_word_embeddings == tied
    assert max(len(tensor) for tensor in load_file("out/adapter_model.safetensors").values()) < 320


def test_a_run_that_began_without_rows_resumes_without_them(monkeypatch):
    unlearnt_base(tied=True)
    with monkeypatch.context() as patch:
        patch.setattr("snugpack.models.training.unlearnt", lambda model, tokens: [])  # as release 0.1.0 ran
        train("base", "out", LORA, "training.save_steps=1")
    train("base", "again", LORA, "training.resume_from_checkpoint=out/checkpoint-1")
    assert logged(Path("again")) == pytest.approx(logged(Path("out")))


def test_rows_can_be_declined_and_going_on_then_stops_at_what_it_cannot_learn():
    unlearnt_base(tied=True)
    train("base", "out", LORA, "model.lora.tokens=[]")
    assert adapter_config("out")["trainable_token_indices"] is None
    assert "never learnt <|stop|>, and out cannot" in refusal(*words("out", "next"))
    train("out", "next", "model.lora.tokens=[]")


@pytest.mark.parametrize(
    ("tied", "option"),
    [
        (True, "targets=q_proj,embed_tokens,lm_head"),
        (True, "targets=q_proj,embed_tokens"),
        (True, "modules_to_save=lm_head,norm"),
        (False, "use_dora=true"),
    ],
)
def test_the_merged_model_gives_the_adapters_logits(tied, option):
    unlearnt_base(tied)
    train("base", "out", LORA, f"model.lora.{option}", "model.lora.use_rslora=true", "model.lora.merge=true")
    expected = PeftModel.from_pretrained(stock("base"), "out")(IDS).logits
    assert not torch.allclose(expected, stock("base")(IDS).logits, atol=1e-2)
    torch.testing.assert_close(stock("out/merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    name, _, value = option.partition("=")
    saved = adapter_config("out")
    assert saved["use_rslora"] and (name == "targets" or saved[name] in (True, value.split(",")))


def test_a_merge_is_summed_in_float32_rounded_once_to_the_bases_format_and_overwrites_nothing():
    tiny_model(vocab_size=320, use_cache=False).bfloat16().save_pretrained("base")
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(stock("base", dtype="float32"), config).save_pretrained("adapter")
    summed = PeftModel.from_pretrained(stock("base", dtype="float32"), "adapter").merge_and_unload().state_dict()
    Path("disk").mkdir()
    Path("half").symlink_to("disk")
    assert figures("merge", "model.name=adapter", "training.output_dir=half")["dtype"] == "bfloat16"
    figures("merge", "model.name=adapter", "model.config.dtype=float32")
    for folder, dtype in ("disk", torch.bfloat16), ("adapter/merged", torch.float32):
        merged = stock(folder)
        torch.testing.assert_close(merged.state_dict(), {k: v.to(dtype) for k, v in summed.items()}, atol=0, rtol=0)
        assert merged.config.use_cache and merged.generation_config.use_cache
    assert "already exists" in refusal("merge", "model.name=adapter")
    assert "nothing to merge" in refusal("merge", "model.name=base")


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["whole", "lora"])
def test_a_token_added_to_the_tokenizer_alone_is_learnt(lora):
    model_folder(Path("base"))
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([f"<|spare{n}|>" for n in range(320 - len(tokenizer))] + ["<|move|>"], special_tokens=True)
    tokenizer.save_pretrained("base")
    train("base", "unused", *lora, "model.lora.merge=true" if lora else "model.lora.rank=0")
    assert stock("unused/merged" if lora else "unused").config.vocab_size == 320
    write_chats("<|move|>yes")
    train("base", "out", *lora, "training.max_steps=30")
    model = AutoPeftModelForCausalLM.from_pretrained("out") if lora else stock("out")
    assert greedy(model, "out", eos_token_id=STOP) == "<|move|>yes<|stop|>"
    assert figures("generate", "model.name=out", "prompt=hello")["completion"] == "<|move|>yes"
    if lora:
        assert "unused has no embedding for <|move|>" in refusal(*words("unused", "next"))


@pytest.mark.parametrize("whole", [["embed_tokens", "lm_head"], None])
def test_going_on_from_an_adapter_keeps_its_tokens_and_shape_and_names_keys_that_cannot_apply(whole):
    model, tokenizer = stock(model_folder(Path("base"))), small_tokenizer()
    tokenizer.add_tokens([f"<|new{n}|>" for n in range(322 - len(tokenizer))], special_tokens=True)
    model.resize_token_embeddings(328, mean_resizing=False)
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=whole, init_lora_weights=False)
    (first := get_peft_model(model, config)).save_pretrained("first")
    tokenizer.save_pretrained("first")
    write_chats(tokenizer.convert_ids_to_tokens(321))
    keys = "model.lora.targets=q_proj", "model.lora.dropout=0.1", "model.lora.merge=true", "training.learning_rate=0"
    said = train("first", "second", LORA, *keys)
    assert "cannot apply: model.lora.rank (it has 2)." in said
    assert [adapter_config("second")[key] for key in ("r", "target_modules", "lora_dropout")] == [2, ["q_proj"], 0.1]
    ids = torch.tensor([[1, 321, 5]])
    torch.testing.assert_close(stock("second/merged")(ids).logits, first(ids).logits, atol=1e-4, rtol=1e-4)


def test_layers_that_train_whole_stay_in_float32_and_go_on_unrounded_beside_a_16_bit_base():
    unlearnt_base(tied=True)
    train("base", "first", LORA, "model.lora.modules_to_save=norm", "training.bf16=true")
    assert "cannot apply" not in train("first", "second", LORA, "training.bf16=true", "training.learning_rate=0")
    first, second = (load_file(f"{name}/adapter_model.safetensors") for name in ("first", "second"))
    norm = first["base_model.model.model.norm.weight"]
    assert not torch.equal(norm, norm.bfloat16().float())
    torch.testing.assert_close(second, first, atol=0, rtol=0)


def test_a_classifiers_adapter_keeps_its_head_and_classes():
    tiny_encoder("bert", AutoModelForSequenceClassification).bert.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    rows = [{"text": f"{word} film", "label": word} for word in ("good", "bad", "fine")]
    write_rows(Path("rows.jsonl"), rows)
    train("base", "first", "task=classify", LORA, "training.max_steps=25")
    write_rows(Path("rows.jsonl"), rows[::2])  # without one class, the others must keep their places
    train("first", "second", "task=classify", "training.learning_rate=0")
    figures("merge", "task=classify", "training.output_dir=second")
    merged, tokenizer = AutoModelForSequenceClassification.from_pretrained("second/merged"), tiny_tokenizer()
    logits = merged(**tokenizer([row["text"] for row in rows], return_tensors="pt")).logits
    assert [merged.config.id2label[best] for best in logits.argmax(1).tolist()] == ["good", "bad", "fine"]
    write_rows(Path("test.jsonl"), [*rows[:2], {**rows[2], "label": "bad"}])
    scores = figures("eval", "model.name=first/checkpoint-25", "data.eval=test.jsonl")
    assert (scores["exact_matches"], scores["first_misses"]) == (2, ["test.jsonl, row 3"])
    assert scores["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor([2, 0, 0])).item(), 1e-4
    )
    assert "adapter for AutoModelForSequenceClassification" in refusal(*words("first", "third", "task=mlm"))


def test_an_adapter_that_does_not_fit_its_base_is_refused():
    get_peft_model(stock(model_folder(Path("base"))), LoraConfig(r=2)).save_pretrained("adapter")
    assert "has no model.layers.1" in refusal(*words("adapter", "out", "model.config.num_hidden_layers=1"))
    Path("base").rename("moved")
    Path("adapter/adapter_config.json").write_text(
        json.dumps(adapter_config("adapter") | {"base_model_name_or_path": str(Path("base").absolute())})
    )
    assert "no such folder. Put its new place in adapter_config.json" in refusal("merge", "model.name=adapter")
    Path("moved").rename("base")
    tensors = load_file("adapter/adapter_model.safetensors")
    renamed = {name.replace(".layers.", ".blocks."): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, "adapter/adapter_model.safetensors")
    assert "adapter does not fit its base" in refusal("merge", "model.name=adapter")
    Path("adapter/adapter_model.safetensors").write_bytes(b"cut")
    assert "Cannot load model.name=adapter" in refusal("merge", "model.name=adapter")
    assert not Path("adapter/merged").exists()


def test_pefts_name_for_all_linear_layers_means_the_default():
    given = "model.name=base", "data.train=rows.jsonl", LORA
    linear = [layer for layer in stock(model_folder(Path("base"))).model.modules() if type(layer) is torch.nn.Linear]
    planned = figures("plan", *given, "model.lora.target_modules=all-linear")
    assert planned["trained_parameters"] == 4 * sum(sum(layer.weight.shape) for layer in linear)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([LORA, "model.lora.modules_to_save=lm_haed"], "no layer with weights is called lm_haed. Did you mean lm_head"),
        ([LORA, "model.lora.tokens=<|end|>"], "has no token <|end|>"),
        (["model.lora.use_dora=true"], "model.lora.use_dora needs LoRA"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(keys, message):
    assert message in refusal(*words(model_folder(Path("base")), "out", *keys))

"""Rows with pixel_values in whole steps, and padded calls with them."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers.utils import is_torchvision_available

import snugpack
from snugpack import Packing, SnugpackError
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.models.multimodal import in_towers, towers
from snugpack.runner import Runner, TokenPlanner
from tests.oracle import distance, take_gradient
from tests.pictures.kit import (
    CHATS,
    FAMILIES,
    as_row,
    chat,
    load_model,
    load_processor,
    picture,
    process,
    stock_row,
    stock_step,
)

NAMES = [name for name in FAMILIES if name != "mistral3" or is_torchvision_available()]
QUESTIONS = [chat([number % 2, f"question {number}"], "yes") for number in range(6)]


@cache
def stock_rows(folder):
    return [stock_row(load_processor(folder), messages) for messages in CHATS]


def padded(folder, chats=CHATS, side="right"):
    """Every token is a label, as TRL has it, placeholders included."""
    batch = dict(process(load_processor(folder), chats, padding_side=side))
    follows = torch.nn.functional.pad(batch["attention_mask"], (1, -1)) * batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].masked_fill(follows == 0, -100)}


def gradient(model, batch):
    model(**batch).loss.backward()
    return take_gradient(model)


@contextmanager
def counting(model):
    """The pictures of each call of LLaVA's tower, and the tokens of each call of an MLP."""
    pictures, tokens = [], []
    tower, projection = model.model.vision_tower, model.model.language_model.layers[0].mlp.up_proj
    with (
        tower.register_forward_pre_hook(lambda _, args: pictures.append(len(args[0]))),
        projection.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:-1].numel())),
    ):
        yield pictures, tokens


@pytest.mark.parametrize("name", NAMES)
def test_steps_and_calls_have_the_stock_gradient(base, name, caplog):
    model, rows = load_model(base(name)), stock_rows(base(name))
    loss, expected = stock_step(model, rows)
    model.activation_checkpointing_enable()
    with caplog.at_level("DEBUG", "snugpack"):
        assert snugpack.backward(model, map(as_row, rows)).item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(model), expected) < 1e-4
    assert caplog.messages[-1].startswith("Layout: rows" if name == "gemma3" else "Layout: forest")
    batch = padded(base(name), side="left" if name in ("qwen3_vl", "qwen3_5", "gemma3") else "right")
    expected = gradient(model, batch)
    with snugpack.packed(model, Packing(mode="tree")) as savings:
        assert distance(gradient(model, batch), expected) < 1e-4
    assert savings.computed < 0.7 * savings.padded


@pytest.mark.parametrize("packing", [Packing(budget=64), Packing(mode="flat"), Packing(mode="off")], ids=str)
def test_a_collated_batch_is_taken_apart_for_any_passes(base, packing):
    model, batch = load_model(base("qwen3_vl")), padded(base("qwen3_vl"), [*CHATS, chat([0, 1], "no")])
    expected = gradient(model, batch)
    snugpack.backward(model, batch, packing=packing)
    assert distance(take_gradient(model), expected) < 1e-4
    with snugpack.packed(model, packing):
        assert distance(gradient(model, batch), expected) < 1e-4


def test_each_picture_goes_through_the_tower_once_and_its_prompt_is_computed_once(base):
    model, batch = load_model(base("llava")), padded(base("llava"), QUESTIONS)
    rows = [[(n % 2, *ids[: end + 1].tolist()) for end in range(len(ids))] for n, ids in enumerate(batch["input_ids"])]
    start = batch["input_ids"][0].tolist().index(model.config.image_token_id)
    distinct = len({prefix for row in rows for prefix in row}) - start
    with counting(model) as (pictures, tokens):
        with snugpack.packed(model):
            model(**batch)
        assert (pictures[-1], tokens[-1]) == (2, distinct)
        snugpack.backward(model, batch)
        assert (pictures[-1], tokens[-1]) == (2, distinct - len(rows))  # nothing is predicted from the last tokens


def test_pictures_that_a_zeroed_projector_makes_alike_stay_apart(base):
    model, batch = load_model(base("llava")), padded(base("llava"), [CHATS[0], chat([1, "what is"], "no")])
    for parameter in model.model.multi_modal_projector.linear_2.parameters():
        parameter.data.zero_()
    expected = gradient(model, batch)
    with snugpack.packed(model):
        assert distance(gradient(model, batch), expected) < 1e-4


def test_a_model_that_is_not_causal_gets_one_sample_in_each_pass(base, caplog):
    config = load_model(base("llava")).config
    parts = {"text_config": config.text_config.to_dict() | {"model_type": "gemma"}, "projection_dim": 16}
    parts |= {"vision_config": config.vision_config.to_dict() | {"model_type": "siglip_vision_model"}}
    model = transformers.PaliGemmaForConditionalGeneration(
        transformers.PaliGemmaConfig(**parts, image_token_index=config.image_token_id)
    )
    rows = [row | {"token_type_ids": (row["labels"] != -100).long()} for row in stock_rows(base("llava"))[:3]]
    _, expected = stock_step(model, rows)
    snugpack.backward(model, map(as_row, rows))
    assert distance(take_gradient(model), expected) < 1e-4
    assert "passes of one sample" in caplog.text


def test_the_pass_that_tries_a_budget_is_full_of_pictures(base):
    model, planner = load_model(base("llava")), TokenPlanner(CrossEntropy(), Packing())
    planner.read_inputs_of(model)
    planner.bounds(list(map(as_row, stock_rows(base("llava")))), "cpu")
    planner.fit(model)
    with counting(model) as (pictures, tokens):
        Runner(model, planner).run([planner.filler(200, 40)])
    assert pictures[0] >= 200 // 6 and 180 < tokens[0] <= 200  # a picture has four tokens


def test_pixels_that_do_not_match_the_placeholders_are_refused(base):
    model, row = load_model(base("llava")), as_row(stock_rows(base("llava"))[0])
    doubled = row | {"pixel_values": row["pixel_values"].repeat(2, 1, 1, 1)}
    with pytest.raises(SnugpackError, match="refuses a row's pictures"):
        snugpack.backward(model, [doubled])
    with pytest.raises(SnugpackError, match="features for"):
        snugpack.backward(model, [row, doubled])


def logs(trainer):
    trainer.train()
    return [entry[name] for entry in trainer.state.log_history[:-1] for name in ("loss", "grad_norm")]


def arguments(kind, folder, **changes):
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
    return kind(folder, use_cpu=True, bf16=False, save_strategy="no", report_to="none", **settings, **changes)


def test_the_trainer_takes_rows_with_and_without_pictures(base, tmp_path):
    folder, args = base("llava_next"), arguments(transformers.TrainingArguments, tmp_path)

    def collate(numbers):
        return padded(folder, [CHATS[number] for number in numbers])

    expected = logs(transformers.Trainer(load_model(folder), args, collate, range(len(CHATS))))
    rows = [as_row(padded(folder, [messages])) for messages in CHATS]
    for more in {"train_dataset": rows}, {"train_dataset": range(len(CHATS)), "data_collator": collate}:
        assert logs(snugpack.Trainer(load_model(folder), args, **more)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trls_trainers_share_a_picture_with_their_own_collators(base, tmp_path, method):
    def row(number):
        question, answer = [{"role": role, "content": f"{role} {number}"} for role in ("user", "assistant")]
        answers = {"completion": [answer]} if method == "SFT" else {"chosen": [answer]}
        answers |= {"rejected": [{"role": "assistant", "content": "no"}]} if method == "DPO" else {}
        return {"images": [picture(number % 2)], "prompt": [question], **answers}

    def trainer():
        torch.manual_seed(0)
        model = get_peft_model(load_model(base("llava")), LoraConfig(r=2, target_modules=["q_proj", "linear_1"]))
        args = arguments(getattr(trl, f"{method}Config"), tmp_path, max_length=None)
        rows, processor = Dataset.from_list(list(map(row, range(8)))), load_processor(base("llava"))
        return getattr(trl, f"{method}Trainer")(model, args=args, train_dataset=rows, processing_class=processor)

    expected = logs(trainer())
    with snugpack.packed(ours := trainer()) as savings:
        assert logs(ours) == pytest.approx(expected, rel=1e-4)
    assert savings.packed_calls == savings.calls and savings.computed < 0.8 * savings.real


def test_layers_that_only_read_pictures_count_among_the_towers():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 32, "pad_token_id": 0}, sizes | {"image_size": 8, "patch_size": 4}
    crossing = text | {"num_key_value_heads": 2, "cross_attention_layers": [1]}
    tiled = vision | {"num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 16}
    git = transformers.GitConfig(**text, vision_config=vision)
    for config in git, transformers.MllamaConfig(text_config=crossing, vision_config=tiled):
        model = transformers.AutoModelForImageTextToText.from_config(config)
        model(input_ids=torch.arange(10, 19)[None], use_cache=False).logits.sum().backward()
        found = towers(model)
        assert all(in_towers(name, found) == (one.grad is None) for name, one in model.named_parameters())

"""Chats with pictures in files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

from snugpack.data.too_long import truncate_paths
from snugpack.plan.sample import Picture, TokenPath
from snugpack.vision.files import content_digest, open_picture
from tests.oracle import distance
from tests.pictures.kit import CHATS, chat, load_model, load_processor, picture, stock_row, stock_step
from tests.words import figures, logged, refusal, write_rows

ONE_STEP = "max_steps=1 per_device_train_batch_size=16 optim=sgd learning_rate=1 max_grad_norm=0 warmup_steps=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for number in range(4):
        picture(number).save(f"data/{number}.png")
    write_chats(CHATS)


def write_chats(chats):
    write_rows(Path("data/rows.jsonl"), [{"messages": messages} for messages in chats])


def words(model, *more, data="data"):
    settings = [*ONE_STEP.split(), "use_cpu=true", "logging_steps=1", "output_dir=out"]
    return f"model.name={model}", f"data.train={data}/rows.jsonl", *(f"training.{word}" for word in settings), *more


def weights(folder):
    return torch.cat([parameter.detach().flatten() for parameter in load_model(folder).parameters()])


@pytest.mark.parametrize(("name", "layout"), [("qwen3_vl", "forest"), ("gemma3", "rows"), ("idefics3", "forest")])
def test_a_step_is_the_stock_models_with_the_stock_processor_and_trains_the_tower(base, name, layout):
    rows = [stock_row(load_processor(base(name)), messages) for messages in CHATS]
    loss, gradient = stock_step(load_model(base(name)), rows)
    assert figures("train", *words(base(name)))["layout"] == layout
    assert logged(Path("out")) == [pytest.approx(loss, rel=1e-4)]
    assert distance(weights(base(name)) - weights("out"), gradient) < 1e-4


def test_verify_checks_a_step_with_pictures(base):
    assert figures("verify", *words(base("llava_next"), "model.lora.rank=2", "model.train_towers=true"))["exact"]


def test_pairs_train_a_lora_that_leaves_the_tower_alone(base):
    answers = {"chosen": chat("", "yes")[1:], "rejected": chat("", "no")[1:]}
    write_rows(Path("data/rows.jsonl"), [{"prompt": chat([number, "what is"]), **answers} for number in (0, 1)])
    figures("train", *words(base("llava"), "task=dpo", "model.lora.rank=2"))
    assert all("language_model" in name for name in load_file("out/adapter_model.safetensors"))
    model, processor, gaps = load_model(base("llava")), load_processor(base("llava")), []
    for number in 0, 1:
        rows = [stock_row(processor, chat([number, "what is"], answer)) for answer in ("yes", "no")]
        good, bad = (-model(**row).loss.item() * (row["labels"] != -100).sum().item() for row in rows)
        gaps.append(good - bad)
    assert load_file("out/reference.safetensors")["train"].tolist() == pytest.approx(gaps, abs=1e-4)


def test_the_cache_notices_other_pictures_under_the_same_names(base):
    def tree(data):
        return figures("plan", *words(base("llava"), data=data))["computed_tokens"]["tree"]

    write_chats([chat([number, "what is"], "yes") for number in (0, 1)])
    apart = tree("data")
    shutil.copytree("data", "copy")
    picture(0).save("copy/1.png")
    merged = tree("copy")
    picture(0).save("data/1.png")
    assert tree("data") == merged < apart


def test_grouping_puts_the_questions_about_a_picture_in_one_step(base):
    def tree(*more):
        return figures("plan", *words(base("llava"), "training.per_device_train_batch_size=4", *more))[
            "computed_tokens"
        ]

    write_chats([chat([number, text], "yes") for number in (0, 1) for text in ("a", "b", "c", "d")])
    in_order = tree("training.train_sampling_strategy=sequential")
    write_chats([chat([number, text], "yes") for text in ("a", "b", "c", "d") for number in (0, 1)])
    assert tree("packing.order=grouped") == in_order


def test_bad_pictures_stop_the_run_with_their_rows(base):
    Path("data/2.png").write_bytes(Path("data/2.png").read_bytes()[:-40])
    Path("data/3.png").unlink()
    message = refusal("train", *words(base("llava")))
    assert "rows.jsonl, row 6" in message and "2.png is truncated" in message
    assert "rows.jsonl, row 7" in message and "3.png" in message and not Path("out/config.json").exists()


def test_a_chat_with_a_picture_is_not_split(base):
    message = refusal("plan", *words(base("llava"), "data.max_length=28", "data.too_long=split"))
    assert "row 9" in message and "data.too_long=truncate or drop" in message


def test_a_path_is_cut_before_a_picture_and_not_through_it():
    tokens = np.arange(10)
    path = TokenPath(tokens, tokens, pictures=(Picture(1, 3, "a", None), Picture(5, 8, "b", None)))
    cuts = [truncate_paths([path], length)[0] for length in (4, 7, 8)]
    assert [(len(cut), len(cut.pictures)) for cut in cuts] == [(4, 1), (5, 1), (8, 2)]


def test_a_picture_is_turned_upright():
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    picture(2).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=tags)
    assert np.array_equal(open_picture("turned.png", content_digest("turned.png")), picture(2))

"""Folders as kohya's users keep them, and ``data.max_pixels``."""

import json
import shutil
from collections import Counter

import pytest
from PIL import Image

from snugpack.diffusion.reading import read_examples
from snugpack.recipe import read_recipe
from tests.diffusion import tiny
from tests.diffusion.kit import PLAIN, UNET, distance, snugpack


def samples(*words):
    data = read_examples(read_recipe(["task=diffusion", *words]), None, None, 0)
    train, held = data.train, data.held.get("", [])
    return Counter((each.photo.path.parent.name, each.caption, each.prior) for each in train), train, held


@pytest.fixture
def project(tmp_path):
    (tiny.write_images(tmp_path / "p/img/3_zwx cat", [(16, 16), (24, 16)]) / "1.txt").unlink()
    tiny.write_images(tmp_path / "p/img/1_other", [(16, 24)], seed=1)
    return tmp_path / "p"


def test_names_give_repeats_and_missing_captions(project, caplog):
    for folder in "img/0_off", "img/3_zwx cat/rejects", "model/sample":
        (tiny.write_images(project / folder, [(8, 8)]) / "0.png").write_bytes(b"never read")
    counts, train, _ = samples(f"data.train={project}", "data.folders=kohya")
    assert counts == {
        ("3_zwx cat", "a cat 0", False): 3,
        ("3_zwx cat", "zwx cat", False): 3,
        ("1_other", "a cat 0", False): 1,
    }
    assert len({(each.photo.digest, each.photo.copy) for each in train}) == 7
    assert "3 image(s) are not directly in a folder with repeats" in caplog.text and len(caplog.messages) == 1
    assert len(samples(f"data.train={project / 'img/3_zwx cat'}", "data.folders=kohya")[1]) == 6


def test_steps_of_repeats_are_full_with_the_fewest_passes(project):
    found = snugpack("plan", f"data.train={project}", "data.folders=kohya", "training.per_device_train_batch_size=2")
    assert [found[key] for key in ("images", "samples", "steps", "passes")] == [3, 7, 4, 5]


def test_repeats_train_as_copies_of_the_file_do(train, project, tmp_path):
    for folder, copies in ("3_zwx cat", 3), ("1_other", 1):
        for copy in range(copies):
            shutil.copytree(project / "img" / folder, tmp_path / "flat" / f"{folder[2:]}{copy}")
    train("pixel", "repeats", *PLAIN, "training.max_steps=2", f"data.train={project}", "data.folders=kohya")
    train("pixel", "copies", *PLAIN, "training.max_steps=2", f"data.train={tmp_path / 'flat'}")
    assert distance(tmp_path / "repeats" / UNET, tmp_path / "copies" / UNET) < 1e-7


@pytest.mark.parametrize(("count", "used"), [(2, 2), (9, 7)])
def test_an_epoch_has_as_many_regularisation_samples_as_others(project, count, used, caplog):
    tiny.write_images(project / "reg/1_cat", [(16, 16)] * count, seed=2)
    named = f"data.train={project / 'img'}", f"data.regularisation={project / 'reg'}"
    for words in [f"data.train={project}"], named, named[:1]:
        prior = [each.photo for each in samples(*words)[1] if each.prior]
        assert (len(set(prior)), len({photo.path for photo in prior})) == (7, used)
    assert ("2 of 9 regularisation image(s) are not used" in caplog.text) == (count > used)
    assert len(samples(named[0], "data.regularisation=[]")[1]) == 7


def test_a_held_out_image_has_no_repeat_in_training(project):
    _, train, held = samples(f"data.train={project}", "data.folders=kohya", "data.eval_share=0.6")
    assert len(held) == 2 and len({each.photo.path for each in (*train, *held)}) == 3 == 2 + len(
        {e.photo.path for e in train}
    )


def test_repeats_are_read_without_a_setting_only_where_names_can_mean_them(project, images, tmp_path, caplog):
    for name in "2024_holiday", "01_intro":
        tiny.write_images(images / name, [(8, 8)])
    samples(f"data.train={images}")
    assert len(samples(f"data.train={project}", "data.folders=plain")[1]) == 3
    assert len(samples(f"data.train={project}")[1]) == 7 and not caplog.text
    for name in "1_intro", "2_middle":
        tiny.write_images(tmp_path / "book" / name, [(8, 8)])
    assert "Set data.folders=kohya if so" in snugpack("plan", f"data.train={tmp_path / 'book'}")
    assert "is not one" in snugpack("plan", f"data.train={tiny.write_images(tmp_path / 'flat')}", "data.folders=kohya")
    (project / "img/1_other").rename(project / "img/20240131_other")
    assert "asks for 20,240,131 repeats" in snugpack("plan", f"data.train={project}", "data.folders=kohya")


def test_a_checkpoint_whose_hash_covers_masks_too_still_resumes(train, tmp_path, caplog):
    words = *PLAIN, "training.max_steps=2", "training.save_steps=1"
    train("pixel", "whole", *words)
    note = tmp_path / "whole/checkpoint-1/snugpack.json"
    stored = json.loads(note.read_text())
    stored["run"]["data"]["content"] = "all files 0123"
    note.write_text(json.dumps(stored))
    train("pixel", "next", *words, f"training.resume_from_checkpoint={note.parent}")
    assert distance(tmp_path / "next" / UNET, tmp_path / "whole" / UNET) == 0 and "cannot be compared" in caplog.text


def test_max_pixels_takes_a_size_and_questions_a_side(saved, tmp_path, caplog):
    Image.new("1", (3000, 2000)).save(tmp_path / "a.png")
    words = f"data.train={tmp_path}", f"model.name={saved('sd1')}", "diffusion.caption=a"
    for size in "1024x1024", "1024 X 1024", "512*2048", "1048576":
        assert snugpack("plan", *words, f"data.max_pixels={size}")["buckets"] == {"1254x836": 1}
    assert snugpack("plan", *words, "data.max_pixels=16x16")["trained_at"] == "16x16" and not caplog.text
    assert "Give both sides, as in 16x16" in snugpack("plan", *words, "data.max_pixels=16")
    snugpack("plan", *words)
    assert "Set data.max_pixels=16x16, the size that the model was trained at" in caplog.text
    assert "as in 512x768" in snugpack("plan", *words, "data.max_pixels=512,512")


@pytest.mark.parametrize(
    ("name", "content"), [("captions/a.txt", "a heron"), ("a.json", '{"caption": "a heron"}'), ("a.tags", "a heron")]
)
def test_no_image_loses_its_only_caption(name, content, tmp_path):
    (tmp_path / "captions").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / name).write_text(content)
    assert [each.photo.caption for each in samples(f"data.train={tmp_path}")[1]] == ["a heron"]


def test_a_caption_that_matches_no_image_stops_the_run_if_an_image_has_none(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "heron.png")
    (tmp_path / "herron.txt").write_text("a heron")
    assert "herron.txt. Name each caption" in snugpack("plan", f"data.train={tmp_path}")


def test_a_test_split_is_not_trained_and_a_size_is_no_count_of_repeats(tmp_path):
    for seed, name in enumerate(["train/512_px", "test/512_px"]):
        tiny.write_images(tmp_path / name, [(8, 8)], seed=seed)
    assert [each.photo.path.parts[-3] for each in samples(f"data.train={tmp_path}")[1]] == ["train"]

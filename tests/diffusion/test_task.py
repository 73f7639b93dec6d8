"""``snugpack plan`` and ``snugpack train``, as a user runs them."""

import json
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file

from snugpack.diffusion.tensor_file import EMBEDDING, LORA
from tests.diffusion import tiny
from tests.diffusion.kit import PLAIN, QUICK, UNET, distance, losses, snugpack


def test_a_run_equals_one_image_at_a_time_with_accumulation(train, saved, tmp_path):
    accumulating = (
        "training.per_device_train_batch_size=1",
        "training.gradient_accumulation_steps=4",
        "packing.mode=off",
    )
    assert train("pixel", "mixed", *PLAIN)["steps"] == train("pixel", "single", *PLAIN, *accumulating)["steps"] == 6
    assert losses(tmp_path / "mixed") == pytest.approx(losses(tmp_path / "single"), rel=1e-5)
    assert distance(tmp_path / "mixed" / UNET, tmp_path / "single" / UNET, saved("pixel") / UNET) < 1e-5


def test_two_processes_train_as_one_does(train, saved, images, tmp_path):
    """Nine images leave one process with nothing in the last step."""
    (images / "0.png").unlink()
    train("sdxl", "one", *PLAIN, "diffusion.token=<pet>", "model.lora.rank=2")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = [f"--master-port={port}", "--no-python", sys.executable, "-c", "from snugpack.cli import main; main()"]
    words = [f"model.name={saved('sdxl')}", f"data.train={images}", f"training.output_dir={tmp_path / 'two'}"]
    words += ["diffusion.token=<pet>", "model.lora.rank=2", "training.per_device_train_batch_size=2"]
    words += ["diffusion.pictures.count=1", "diffusion.pictures.steps=1"]
    subprocess.run([*launch, *program, "train", *QUICK, *PLAIN, *words], check=True, timeout=900)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    one, two = (load_file(tmp_path / run / LORA) | load_file(tmp_path / run / EMBEDDING) for run in ("one", "two"))
    # These start at zero, so they hold nothing but the updates.
    ups = [torch.cat([run[key].flatten() for key in one if "lora_up" in key]) for run in (one, two)]
    assert (ups[0] - ups[1]).norm() < 1e-5 * ups[0].norm()
    torch.testing.assert_close(one, two)


@pytest.mark.parametrize("leftovers", ["mix", "resample"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(train, tmp_path, leftovers):
    words = "model.lora.rank=2", "diffusion.token=<pet>", "training.save_steps=4", f"diffusion.leftovers={leftovers}"
    train("sd2", "whole", *words)
    checkpoint = tmp_path / "whole" / "checkpoint-4"
    assert train("sd2", "resumed", *words, f"training.resume_from_checkpoint={checkpoint}")["steps"] == 6
    for name in LORA, EMBEDDING:
        assert distance(tmp_path / "resumed" / name, tmp_path / "whole" / name, checkpoint / name) == 0
    assert all("lora_" in key or key.endswith("vectors") for key in load_file(checkpoint / "model.safetensors"))


def test_a_checkpoint_of_other_weights_is_refused(train, tmp_path):
    train("sd1", "run", "diffusion.token=<pet>", "training.max_steps=1")
    assert "other weights" in train("sd1", "run", "model.lora.rank=2", "training.resume_from_checkpoint=true")
    assert "other weights" in train(
        "sd1", "run", "diffusion.token=<pet>", "diffusion.vectors=2", "training.resume_from_checkpoint=true"
    )


def test_a_pixel_model_learns_draws_pictures_and_loads_in_diffusers(train, tmp_path):
    pictures = "diffusion.pictures.count=3", "diffusion.pictures.steps=2", "training.save_steps=4"
    figures = train(
        "pixel", "run", *pictures, "data.eval_share=0.2", "training.learning_rate=3e-3", "training.max_steps=6"
    )
    assert figures["eval_loss"] < 0.95 * figures["eval_loss_before"]
    sheets = sorted((tmp_path / "run" / "pictures").iterdir())
    assert [sheet.name for sheet in sheets] == ["step-000000.png", "step-000004.png", "step-000006.png"]
    assert len({sheet.read_bytes() for sheet in sheets}) == 3
    assert DiffusionPipeline.from_pretrained(tmp_path / "run")(num_inference_steps=2).images[0].size == (8, 8)


def test_textual_inversion_leaves_one_file_of_weights(train, tmp_path):
    train("sd1", "run", "diffusion.token=<pet>", "training.max_steps=1")
    assert [path.name for path in (tmp_path / "run").glob("*.safetensors")] == [EMBEDDING]


def test_gradient_checkpointing_changes_nothing_and_bf16_little(train, tmp_path):
    words = *PLAIN, "diffusion.token=<pet>", "model.lora.rank=2", "training.max_steps=2", "data.max_pixels=64"
    train("sdxl", "plain", *words)
    train("sdxl", "recomputed", *words, "training.gradient_checkpointing=true", "packing.budget=2048")
    train("sdxl", "half", *words, "training.bf16=true", "diffusion.pictures.count=1", "diffusion.pictures.steps=1")
    torch.testing.assert_close(
        load_file(tmp_path / "recomputed" / LORA), load_file(tmp_path / "plain" / LORA), atol=1e-8, rtol=1e-5
    )
    assert 0 < abs(losses(tmp_path / "half")[1] - losses(tmp_path / "plain")[1]) < 0.02
    assert {tensor.dtype for tensor in load_file(tmp_path / "half" / LORA).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("pixel", ["model.lora.rank=2"], "is a pixel model"),
        ("pixel", ["data.snap=3"], "must be a multiple of 2"),
        ("pixel", ["packing.budget=300"], "384 pixels, over packing.budget=300"),
        ("pixel", ["data.max_pixels=3"], "is an area"),
        ("pixel", ["data.eval_share=0.99"], "leaves none"),
        ("pixel", ["diffusion.background=whit"], "is not a colour"),
        ("pixel", ["packing.order=grouped"], "is for text"),
        ("sd1", ["diffusion.token=a"], "already in the vocabulary"),
        ("sd1", ["diffusion.token=<Pet>", "diffusion.vectors=2"], "Spell it <pet>."),
        ("sd1", ["diffusion.token=<pet>", "diffusion.vectors=30"], "has a caption of 36 tokens"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(train, tmp_path, family, words, message):
    assert message in train(family, "run", *words)
    assert not list((tmp_path / "run").glob("*"))


def test_bad_files_stop_a_run_before_it_starts(train, images):
    assert "lies inside" in train("pixel", "images/run")
    Image.new("1", (2400, 1800)).save(images / "camera.png")
    assert "camera.png at 2400x1800. Set data.max_pixels" in train("pixel", "run")
    (images / "3.png").write_bytes((images / "3.png").read_bytes()[:200])
    assert "3.png is truncated" in train("pixel", "run")


@pytest.mark.parametrize(("too_long", "samples"), [("truncate", 10), ("drop", 9)])
def test_a_long_caption_is_cut_or_dropped_only_when_asked(saved, images, too_long, samples, caplog):
    (images / "4.txt").write_text("a" * 31)
    words = f"model.name={saved('sd1')}", f"data.train={images}"
    assert "4.png has a caption of 31 tokens" in snugpack("plan", *words)
    assert snugpack("plan", *words, f"data.too_long={too_long}")["samples"] == samples
    assert "4.png" in caplog.text


def test_held_out_images_are_not_trained_on(images):
    tiny.write_images(images / "held", [(16, 16)] * 2, seed=1)
    figures = snugpack("plan", f"data.train={images}", f"data.eval={images / 'held'}")
    assert (figures["samples"], figures["eval_samples"]) == (10, 2)


def test_the_plan_of_a_real_folder_stands_beside_the_older_ways(shared_data, tmp_path):
    histogram = json.loads((shared_data / "image-sizes.json").read_text())["uncropped"]
    for at, size in enumerate(Counter(histogram).elements()):
        Image.new("1", tuple(map(int, size.split("x")))).save(tmp_path / f"{at}.png")
    figures = snugpack("plan", f"data.train={tmp_path}", "data.snap=1")
    assert (figures["buckets"], figures["steps"], figures["passes"], figures["cropped"]) == (histogram, 21, 56, 0)
    methods = figures["methods"]
    assert (methods["accumulate"]["passes"], methods["drop"]["missed"]) == (168, sum(n % 8 for n in histogram.values()))
    assert methods["resample"]["missed"] == methods["resample"]["repeated"] == pytest.approx(89, abs=2)
    assert snugpack("plan", f"data.train={tmp_path}")["passes"] == 29


def test_the_page_shows_every_image_and_keeps_captions_as_text(images, tmp_path):
    (images / "0.txt").write_text('"><script>alert(1)</script>')
    figures = snugpack("plan", f"data.train={images}", "--report", str(tmp_path / "page.html"))
    assert figures["buckets"] == {"16x16": 6, "24x16": 4}
    assert figures["cropped"] == pytest.approx(3 * 0.2 / 10)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img ") == 10 and "<script>" not in page and "&lt;script&gt;" in page

"""The options that kohya's users expect, against the stock model on one image at a time."""

from collections import Counter
from hashlib import sha256

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file

from snugpack.diffusion.captions import varied
from snugpack.diffusion.tensor_file import LORA
from snugpack.plan.planner import Step
from snugpack.settings.data import Data
from tests.diffusion import tiny
from tests.diffusion.kit import PLAIN, distance, losses

TAGS = "zwx, cat, red, fur, asleep, window, morning, blanket, indoors"  # 53 tokens, where the encoders read 30
EVERY = {"max_token_length": 60, "shuffle_caption": True, "keep_tokens": 1, "caption_dropout_rate": 0.3}
EVERY |= {"min_snr_gamma": 0.5, "noise_offset": 0.2, "prior_loss_weight": 0.4}


@pytest.fixture
def project(tmp_path):
    """Two images twice and one once, and two for regularisation."""
    tiny.write_images(tmp_path / "p/img/2_zwx cat", [(16, 16), (24, 16)])
    (tmp_path / "p/img/2_zwx cat/0.txt").write_text(TAGS)
    (tiny.write_images(tmp_path / "p/img/1_zwx", [(16, 16)], seed=1) / "0.txt").unlink()
    for file in tiny.write_images(tmp_path / "p/reg/1_cat", [(16, 16)] * 2, seed=2).glob("*.txt"):
        file.unlink()
    return tmp_path / "p"


def stock_text(pipe, caption, clip_skip):
    """A caption of up to 60 letters and commas, as two prompts whose inner marks are left out."""
    words = pipe.tokenizer.tokenize(caption)
    states, pooled = [], None
    for name in [name for name in ("", "_2") if hasattr(pipe, f"tokenizer{name}")]:
        tokenizer, encoder = getattr(pipe, f"tokenizer{name}"), getattr(pipe, f"text_encoder{name}")
        rows = [[76, *tokenizer.convert_tokens_to_ids(part), 77] for part in (words[:30], words[30:])]
        ids = tokenizer.pad({"input_ids": rows}, padding="max_length", return_tensors="pt").input_ids
        output = encoder(ids, output_hidden_states=True)
        both = output.hidden_states[-2]
        if not hasattr(pipe, "tokenizer_2"):
            both = encoder.final_layer_norm(output.hidden_states[-clip_skip])
        states, pooled = [*states, torch.cat([both[0, :-1], both[1, 1:]])], output[0][:1]
    return torch.cat(states, -1)[None], pooled


def stock_loss(pipe, photo, copy, caption, clip_skip):
    key = f"0 3 {sha256(photo.path.read_bytes()).hexdigest()} {copy} 0"
    generator = torch.Generator().manual_seed(int.from_bytes(sha256(key.encode()).digest()[:7]))
    timestep, image = torch.randint(1000, (1,), generator=generator), Image.open(photo.path)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    clean = pipe.vae.encode(pixels).latent_dist.sample(generator).detach() * pipe.vae.config.scaling_factor
    noise = torch.randn(clean.shape, generator=generator) + 0.2 * torch.randn(1, 4, 1, 1, generator=generator)
    scheduler, (text, pooled) = DDPMScheduler.from_config(pipe.scheduler.config), stock_text(pipe, caption, clip_skip)
    added = {"text_embeds": pooled, "time_ids": torch.tensor([[*image.size[::-1], 0, 0, *image.size[::-1]]])}
    guess = pipe.unet(scheduler.add_noise(clean, noise, timestep), timestep, text, added_cond_kwargs=added).sample
    snr, velocity = compute_snr(scheduler, timestep), scheduler.config.prediction_type == "v_prediction"
    error = torch.nn.functional.mse_loss(guess, scheduler.get_velocity(clean, noise, timestep) if velocity else noise)
    return error * snr.clamp(max=0.5) / (snr + velocity) * (0.4 if "reg" in photo.path.parts else 1)


def as_text(tokenizer, ids):
    return "".join(tokenizer.convert_ids_to_tokens([each for each in ids[0] if 0 < each < 76])).replace("</w>", " ")


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
def test_a_step_with_every_option_equals_the_stock_model_on_one_image_at_a_time(rig, saved, project, family):
    rig = rig(family, data=Data(train=str(project), folders="kohya"), clip_skip=2, **EVERY)
    pipe, planner, copies, expected = DiffusionPipeline.from_pretrained(saved(family)), rig.planner(), Counter(), 0
    for example in rig.train:
        caption = as_text(pipe.tokenizer, planner.loss._caption(example, 3))
        expected += stock_loss(pipe, example.photo, copies[example.photo.path], caption, 2) / 10
        copies[example.photo.path] += 1
    expected.backward()
    passes = planner.plan(Step(samples=list(rig.train), budget=10**6, epoch=3)).passes
    loss = rig.backward(planner, passes)
    assert len(passes) == 2 and loss == pytest.approx(expected.item(), rel=1e-5)
    got, wanted = (
        torch.cat([each.grad.flatten() for each in unet.parameters()]) for unet in (rig.model.unet, pipe.unet)
    )
    assert (got - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize(("token", "front"), [(None, ["zwx"]), ("<pet>", ["", "zwx"])])
def test_shuffling_keeps_the_first_tags_and_all_the_others(rig, project, token, front):
    rig = rig("sd1", data=Data(train=str(project), folders="kohya"), token=token, **EVERY)
    example, tokenizer = next(each for each in rig.train if TAGS in each.caption), rig.source.tokenizers()[0]
    texts = [as_text(tokenizer, varied(example, str(key), rig.settings, rig.prompts)) for key in range(200)]
    orders = [text.replace(" ", "").split(",") for text in texts if text]
    assert 120 < len(orders) < 160 and len(set(map(tuple, orders))) > 110
    assert all(
        tags[: len(front)] == front and sorted(tags[len(front) - 1 :]) == sorted(TAGS.split(", ")) for tags in orders
    )
    assert rig.planner().loss._caption(example, None) == example.ids
    assert {each.caption for each in rig.train if each.prior} == {"cat"}


def test_a_run_with_every_option_equals_accumulation_and_resumes(train, project, tmp_path):
    words = [*PLAIN, f"data.train={project}", "data.folders=kohya", "model.lora.rank=2", "diffusion.clip_skip=2"]
    words += [f"diffusion.{key}={value}" for key, value in EVERY.items()]
    words += ["diffusion.text_encoder_lr=0.1", "training.max_steps=4", "training.save_steps=2"]
    single = "training.per_device_train_batch_size=1", "training.gradient_accumulation_steps=4", "packing.mode=off"
    resume = f"training.resume_from_checkpoint={tmp_path / 'whole' / 'checkpoint-2'}"
    for name, more in {"whole": (), "single": single, "resumed": [resume]}.items():
        assert train("sd1", name, *words, *more)["steps"] == 4
    assert losses(tmp_path / "single") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)
    ups = [
        [t for k, t in sorted(load_file(tmp_path / run / LORA).items()) if "_up." in k] for run in ("whole", "single")
    ]
    whole, single = (torch.cat([each.flatten() for each in run]) for run in ups)
    assert (whole - single).norm() < 1e-5 * whole.norm()
    assert distance(tmp_path / "resumed" / LORA, tmp_path / "whole" / LORA) == 0
    assert "diffusion.noise_offset was 0.2" in train("sd1", "other", *words, resume, "diffusion.noise_offset=0")


def test_the_text_encoder_keeps_its_own_rate_when_the_run_gets_another(train, tmp_path):
    def largest(part):
        tensors = load_file(tmp_path / "run" / LORA)
        return max(tensors[key].abs().max().item() for key in tensors if key.startswith(part) and "_up." in key)

    words = "model.lora.rank=2", "diffusion.text_encoder_lr=1e-6", "training.lr_scheduler_type=constant"
    train("sd1", "run", *words, "training.max_steps=1", "training.learning_rate=1e-3")
    assert (largest("lora_unet"), largest("lora_te")) == pytest.approx((1e-3, 1e-6), rel=0.01)  # Adam's first step
    train(
        "sd1",
        "run",
        *words,
        "training.max_steps=2",
        "training.learning_rate=0.1",
        "training.resume_from_checkpoint=true",
    )
    assert largest("lora_unet") > 0.05 and 1.5e-6 < largest("lora_te") < 2.1e-6


@pytest.mark.parametrize(
    ("family", "word", "message"),
    [
        ("pixel", "diffusion.shuffle_caption=true", "reads no text"),
        ("sd1", "diffusion.clip_skip=3", "must be 1 to 2"),
        ("sdxl", "diffusion.clip_skip=1", "SDXL always reads"),
        ("sd1", "diffusion.keep_tokens=1", "Set diffusion.shuffle_caption=true"),
        ("sd1", "diffusion.text_encoder_lr=1e-5", "no weight of a text encoder trains"),
        ("sd1", "diffusion.prior_loss_weight=0.5", "needs regularisation images"),
        ("sd1", "diffusion.zero_terminal_snr=true", "is for models that predict velocity"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(train, family, word, message):
    assert message in train(family, "run", word)

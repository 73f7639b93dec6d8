from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file

from snugpack.diffusion.export import save_additions
from snugpack.diffusion.tensor_file import EMBEDDING
from snugpack.plan.planner import Step
from snugpack.settings.model import Lora


def run(rig, planner, samples, budget=10**6, **step):
    """The loss and gradient of a step, and its passes."""
    rig.model.zero_grad()
    passes = planner.plan(Step(samples=samples, budget=budget, **step)).passes
    loss = rig.backward(planner, passes)
    return loss, {name: weight.grad for name, weight in rig.model.named_parameters() if weight.requires_grad}, passes


def distance(got, expected):
    got, expected = (torch.cat([each[name].flatten() for name in expected]) for each in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


def stock_loss(pipe, path, caption, epoch):
    """One image through the stock pipeline's parts, as diffusers' training examples do it."""
    key = f"0 {epoch} {sha256(path.read_bytes()).hexdigest()} 0 0"
    generator = torch.Generator().manual_seed(int.from_bytes(sha256(key.encode()).digest()[:7]))
    timestep = torch.randint(1000, (1,), generator=generator)
    image = Image.open(path)
    clean = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    conditions = {}
    if "vae" in pipe.components:
        clean = pipe.vae.encode(clean).latent_dist.sample(generator).detach() * pipe.vae.config.scaling_factor
        text = pipe.encode_prompt(caption, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False)
        conditions["encoder_hidden_states"] = text[0]
        if len(text) == 4:
            sizes = torch.tensor([[image.height, image.width, 0, 0, image.height, image.width]])
            conditions["added_cond_kwargs"] = {"text_embeds": text[2], "time_ids": sizes}
    noise, scheduler = torch.randn(clean.shape, generator=generator), DDPMScheduler.from_config(pipe.scheduler.config)
    velocity = scheduler.config.prediction_type == "v_prediction"
    guess = pipe.unet(scheduler.add_noise(clean, noise, timestep), timestep, **conditions).sample
    return torch.nn.functional.mse_loss(guess, scheduler.get_velocity(clean, noise, timestep) if velocity else noise)


def stock_step(pipe, examples, epoch):
    loss = sum(stock_loss(pipe, each.photo.path, each.photo.caption, epoch) for each in examples) / len(examples)
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("family", ["pixel", "sd1", "sd2", "sdxl"])
def test_a_step_equals_the_stock_model_on_one_image_at_a_time(rig, saved, family):
    rig, pipe = rig(family), DiffusionPipeline.from_pretrained(saved(family))
    loss, gradient, passes = run(rig, rig.planner(), list(rig.train), epoch=3)
    assert sorted(len(one.batch.examples) for one in passes) == [3, 3, 4]
    assert loss == pytest.approx(stock_step(pipe, rig.train, 3), rel=1e-5)
    assert distance(gradient, {f"unet.{name}": weight.grad for name, weight in pipe.unet.named_parameters()}) < 1e-5


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_new_word_gets_the_gradient_of_its_rows_in_the_stock_table(rig, saved, tmp_path, family):
    rig, pipe = rig(family, token="<pet>", vectors=2), DiffusionPipeline.from_pretrained(saved(family))
    save_additions(rig.model, "<pet>", tmp_path)
    tensors = load_file(tmp_path / EMBEDDING)
    encoders = [pipe.text_encoder]
    if family == "sd1":
        assert {key: tensor.shape for key, tensor in tensors.items()} == {"<pet>": (2, 8)}
        pipe.load_textual_inversion(str(tmp_path))
    else:
        assert {key: tensor.shape for key, tensor in tensors.items()} == {"clip_l": (2, 8), "clip_g": (2, 12)}
        pipe.load_textual_inversion(tensors["clip_l"], "<pet>", pipe.tokenizer, pipe.text_encoder)
        pipe.load_textual_inversion(tensors["clip_g"], "<pet>", pipe.tokenizer_2, pipe.text_encoder_2)
        pipe.text_encoder_2.text_model.eos_token_id = pipe.tokenizer_2.eos_token_id
        encoders.append(pipe.text_encoder_2)
    loss, gradient, _ = run(rig, rig.planner(), list(rig.train))
    assert loss == pytest.approx(stock_step(pipe, rig.train, 0), rel=1e-5)
    for got, encoder in zip(gradient.values(), encoders, strict=True):
        assert distance({"": got}, {"": encoder.get_input_embeddings().weight.grad[-2:]}) < 1e-5


@pytest.mark.parametrize("family", ["sd2", "sdxl"])
def test_a_loras_gradient_is_the_same_under_any_budget(rig, family):
    rig = rig(family, Lora(rank=2))
    loss, expected, passes = run(rig, rig.planner(mode="off"), list(rig.train))
    assert len(passes) == 10 and all(gradient.any() for gradient in expected.values())
    for budget, count in (10**6, 3), (800, 5):
        again, gradient, passes = run(rig, rig.planner(), list(rig.train)[::-1], budget)
        assert (len(passes), again) == (count, pytest.approx(loss, rel=1e-5))
        assert distance(gradient, expected) < 1e-5


def test_an_image_in_a_short_step_weighs_what_any_other_does(rig):
    rig = rig("pixel")
    loss, whole, _ = run(rig, rig.planner(step_size=2), list(rig.train)[:2])
    (first, one, _), (second, other, _) = (run(rig, rig.planner(step_size=2), [rig.train[at]]) for at in (0, 1))
    assert distance({name: one[name] + other[name] for name in one}, whole) < 1e-5
    assert (first + second) / 2 == pytest.approx(loss, rel=1e-5)


def test_noise_is_new_for_each_epoch_seed_copy_and_draw_but_fixed_in_evaluation(rig):
    rig = rig("sd1")
    example, planner = rig.train[0], rig.planner()
    twin = replace(example, photo=replace(example.photo, copy=1))
    draws = [planner.loss.noised(*key) for key in [(example, 0), (example, 1), (twin, 0), (rig.train[10], 0)]]
    draws.append(rig.planner(seed=1).loss.noised(example, 0))
    assert len({noise.sum().item() for _, _, noise in draws}) == 5
    assert len({run(rig, planner, [example], epoch=epoch, training=False)[0] for epoch in (0, 1)}) == 1


def test_a_resampled_image_gets_a_row_of_its_own_each_time(rig):
    rig = rig("pixel")
    rows = [row for step in rig.planner(leftovers="resample").schedule(rig.train, 8, 0)(0) for row in step]
    assert len(set(rows)) == 16 > len({rig.train[row].photo for row in rows})


@pytest.mark.parametrize("processes", [2, 3, 16])
def test_processes_share_a_step_evenly_and_split_few_buckets(rig, processes):
    rig = rig("pixel")
    steps = [Step(samples=list(rig.train), budget=10**6, process=at, processes=processes) for at in range(processes)]
    works = [rig.planner().plan(step) for step in steps]
    dealt = [example.photo.digest for work in works for one in work.passes for example in one.batch.examples]
    assert sorted(dealt) == [example.photo.digest for example in rig.train]
    assert sum(len(work.passes) for work in works) <= 3 + processes - 1
    assert max(work.real for work in works) <= sum(work.real for work in works) / processes + 24 * 16


def test_the_state_holds_only_trained_weights_and_loads_strictly(rig):
    model = rig("sdxl", token="<pet>").model
    assert [tensor.shape for tensor in model.state_dict().values()] == [(1, 8), (1, 12)]
    model.load_state_dict({name: tensor * 0 for name, tensor in model.state_dict().items()}, strict=True)
    assert not any(weight.any() for weight in model.parameters() if weight.requires_grad)


def test_a_filler_reaches_every_trained_weight_and_changes_none(rig):
    rig = rig("sdxl", Lora(rank=2), token="<pet>")
    planner = rig.planner()
    rig.backward(planner, [planner.filler()])
    assert not any(weight.grad.any() for weight in rig.model.parameters() if weight.requires_grad)
    assert [example.size for example in planner.filler(3 * 384, 384).batch.examples] == [(24, 16)] * 3


@pytest.mark.cuda
def test_a_gpu_gives_the_gradient_of_the_cpu(rig, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rig = rig("sdxl", Lora(rank=2), token="<pet>")
    planner = rig.planner()
    _, expected, _ = run(rig, rig.planner(mode="off"), list(rig.train))
    rig.model.zero_grad()
    rig.model.cuda()
    _, gradient, _ = run(rig, planner, list(rig.train))
    assert distance({name: each.cpu() for name, each in gradient.items()}, expected) < 1e-4

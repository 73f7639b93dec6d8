"""The models that people have: single files, fp16 files, and those that cannot be trained."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from snugpack import SnugpackError
from snugpack.diffusion import single_file
from snugpack.diffusion.opening import open_model, with_tried_prediction
from snugpack.diffusion.prediction import smooth_picture
from snugpack.diffusion.tensor_file import LORA
from snugpack.recipe import read_recipe
from tests.diffusion import original, tiny
from tests.diffusion.kit import losses, snugpack
from tests.words import refusal


@cache
def original_tensors(family):
    return original.tensors(tiny.pipeline(family), family)


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The folders that the hub has, by name: none, unless a test adds one."""
    folders = {}
    monkeypatch.setattr(single_file, "snapshot_download", lambda name, **_: folders[name])
    return folders


@pytest.fixture
def single(tmp_path):
    def write(family, changes=(), metadata=None, without="nothing"):
        tensors = {key: each for key, each in original_tensors(family).items() if without not in key} | dict(changes)
        save_file(tensors, tmp_path / "model.safetensors", metadata)
        return tmp_path / "model.safetensors"

    return write


def opened(*words):
    return open_model(read_recipe(["task=diffusion", *words]))


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
def test_a_single_file_has_the_weights_that_diffusers_finds_in_it(single, saved, family):
    file, pipe = single(family), tiny.pipeline(family)
    stock = type(pipe).from_single_file(str(file), config=str(saved(family)))
    source, _, _ = opened(f"model.name={file}", f"model.pipeline={saved(family)}")
    ours = [source.unet(torch.float32), source.vae(), *source.encoders(torch.float32)]
    for name, part in zip(["unet", "vae", *source.encoder_names], ours, strict=True):
        for other in pipe, stock:
            torch.testing.assert_close(part.state_dict(), getattr(other, name).state_dict(), atol=0, rtol=0)
    assert source.prediction == pipe.scheduler.config.prediction_type


def test_a_single_file_trains_as_its_folder_does_and_is_left_alone(single, saved, train, hub, tmp_path):
    file, words = single("sdxl"), ("model.lora.rank=2", "training.max_steps=1", "data.max_pixels=8x8")
    before, hub["stabilityai/stable-diffusion-xl-base-1.0"] = file.read_bytes(), saved("sdxl")
    train("sdxl", "folder", *words)
    train("sdxl", "file", *words, f"model.name={file}", "model.lora.merge=true")
    assert losses(tmp_path / "file") == losses(tmp_path / "folder") and file.read_bytes() == before
    torch.testing.assert_close(load_file(tmp_path / "file" / LORA), load_file(tmp_path / "folder" / LORA))
    assert diffusers.DiffusionPipeline.from_pretrained(tmp_path / "file" / "merged").text_encoder_2
    single("sdxl", {"model.diffusion_model.out.2.bias": torch.ones(4)})
    again = train("sdxl", "file", *words, f"model.name={file}", "training.resume_from_checkpoint=true")
    assert "from another model" in again


@pytest.mark.parametrize("beside", ["model", "."])
def test_configurations_are_found_beside_the_file_or_asked_for(single, saved, tmp_path, beside):
    file = single("sd1")
    with pytest.raises(SnugpackError, match=r"is Stable Diffusion 1\.x, and holds weights only.* Set model\.pipeline"):
        opened(f"model.name={file}")
    with pytest.raises(SnugpackError, match="has another layout"):
        opened(f"model.name={file}", f"model.pipeline={saved('sd2')}")
    shutil.copytree(saved("sd1"), tmp_path / beside, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    assert opened(f"model.name={file}")[0].unet(torch.bfloat16).dtype == torch.bfloat16


def test_a_text_encoder_may_lack_a_level_in_its_names(saved, tmp_path):
    tensors = {key.replace(".text_model", ""): each.half() for key, each in original_tensors("sd1").items()}
    save_file(tensors, tmp_path / "mix.safetensors")
    source, _, _ = opened(f"model.name={tmp_path / 'mix.safetensors'}", f"model.pipeline={saved('sd1')}")
    expected = tiny.pipeline("sd1").text_encoder.half().float()
    torch.testing.assert_close(source.encoders(torch.float32)[0].state_dict(), expected.state_dict())


@pytest.mark.parametrize("without", ["out.2.bias", "first_stage_model.quant_conv", "final_layer_norm"])
def test_a_missing_tensor_is_never_made_up(single, saved, train, without):
    words = f"model.name={single('sd1', without=without)}", f"model.pipeline={saved('sd1')}"
    assert "does not fit the" in train("sd1", "run", *words)


def test_velocity_is_told_from_each_programs_marker(single, saved):
    def source(file, *words):
        return opened(f"model.name={file}", f"model.pipeline={saved('sd1')}", *words)[0]

    assert source(single("sd1")).prediction == "epsilon"
    assert source(single("sd1"), "diffusion.prediction=v_prediction").prediction == "v_prediction"
    assert source(single("sd1", metadata={"modelspec.prediction_type": "v"})).prediction == "v_prediction"
    marked = source(single("sd1", {"v_pred": torch.tensor([]), "ztsnr": torch.tensor([])}))
    assert (marked.prediction, marked.scheduler().alphas_cumprod[-1]) == ("v_prediction", 0)
    single("sd1").with_suffix(".yaml").write_bytes(b'model:\r\n  params:\r\n    parameterization: "v"\r\n')
    assert source(single("sd1")).prediction == "v_prediction"


@pytest.mark.parametrize(("family", "truth"), [("sd1", "v_prediction"), ("sd2", "epsilon"), ("sd1", "epsilon")])
def test_an_unmarked_file_is_taken_for_what_it_predicts(single, saved, family, truth, caplog):
    source, settings, prompts = opened(f"model.name={single(family)}", f"model.pipeline={saved(family)}")
    vae, signal = source.vae(), source.scheduler().alphas_cumprod
    known = 0.8 * vae.encode(smooth_picture(64)).latent_dist.mean * vae.config.scaling_factor

    def denoiser(noisy, timestep, ids, frames):
        kept, lost = signal[timestep].sqrt(), (1 - signal[timestep]).sqrt()
        noise = (noisy - kept * known) / lost
        return noise if truth == "epsilon" else kept * noise - lost * known

    model = SimpleNamespace(to=lambda device: denoiser)
    assert with_tried_prediction(source, settings, prompts, model, vae, "cpu").prediction == truth
    assert (f"diffusion.prediction={truth}" in caplog.text) == (truth != source.prediction)


def test_a_pipeline_of_fp16_files_trains(train, tmp_path):
    pipe = tiny.pipeline("sd1").to(torch.float16)
    pipe.save_pretrained(tmp_path / "half", variant="fp16")
    pipe.to(torch.float32).save_pretrained(tmp_path / "full")
    for name in "half", "full":
        train("sd1", f"{name}-run", f"model.name={tmp_path / name}", "diffusion.token=<pet>", "training.max_steps=1")
    assert losses(tmp_path / "half-run") == losses(tmp_path / "full-run")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("EDMEulerScheduler", {}, "EDM"),
        ("EDMDPMSolverMultistepScheduler", {}, "EDM"),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous"}, "EDM"),
        ("FlowMatchEulerDiscreteScheduler", {}, "flow matching"),
        ("UniPCMultistepScheduler", {"use_flow_sigmas": True}, "flow matching"),
        ("CMStochasticIterativeScheduler", {}, "another target"),
        ("EulerDiscreteScheduler", {}, None),
        ("DPMSolverSDEScheduler", {}, None),
    ],
)
def test_a_scheduler_of_another_target_is_refused_by_name(saved, tmp_path, kind, options, message):
    file = shutil.copytree(saved("sd1"), tmp_path / "model") / "scheduler" / "scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"_class_name": kind, **options}))
    if message is None:
        assert opened(f"model.name={tmp_path / 'model'}")[0].prediction == "epsilon"
    else:
        with pytest.raises(SnugpackError, match=f"{kind}, so it was trained with {message}"):
            opened(f"model.name={tmp_path / 'model'}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["lora_unet_mid_block_attentions_0_proj_in.lora_down.weight"], "is a LoRA. Set model.name to the checkpoint"),
        (["unet.mid_block.attentions.0.proj_in.lora_A.weight"], "go on from it with model.lora.weights="),
        (["emb_params"], "go on from it with diffusion.embedding="),
        (["model.diffusion_model.double_blocks.0.img_attn.qkv.weight"], "is a Flux model"),
        (["model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight"], "is a Stable Diffusion 3 model"),
        (["clip_txt_mapper.weight", "x"], "of an unknown kind"),
        (["cap_embedder.0.weight", "x"], "of the family lumina2"),
        (["control_model.time_embed.0.weight"], "is a ControlNet"),
        (["decoder.conv_in.weight"], "is an autoencoder"),
        (["model.diffusion_model.input_blocks.1.0.op.weight"], "has a UNet but no text encoder"),
        (["model.diffusion_model.input_blocks.0.0.weight"], "takes 9 channels"),
        (["model.diffusion_model.input_blocks.1.0.op.weight", "edm_mean"], "trained with EDM"),
    ],
)
def test_a_file_of_another_kind_is_named(images, tmp_path, keys, message):
    save_file({key: torch.zeros(2, 9) for key in keys}, tmp_path / "x.safetensors")
    assert message in snugpack("plan", f"model.name={tmp_path / 'x.safetensors'}", f"data.train={images}")


def test_a_pickle_or_a_broken_download_is_named(single, train, tmp_path):
    for name in "x.ckpt", "renamed.safetensors":
        torch.save({"state_dict": {}}, tmp_path / name)
        assert "is a pickle" in train("sd1", "run", f"model.name={tmp_path / name}")
    file = single("sd1")
    file.write_bytes(file.read_bytes()[:-100])
    assert "is cut short" in train("sd1", "run", f"model.name={file}")
    assert "does not exist" in train("sd1", "run", "model.name=absent.safetensors")


def test_a_checkpoint_given_to_a_text_task_names_the_right_one(tmp_path):
    (file := tmp_path / "old.ckpt").write_bytes(b"\x80")
    assert "task=diffusion" in refusal("train", f"model.name={file}", "data.train=examples/chats.jsonl")
    assert "no such folder" in refusal("generate", "model.name=runs/of/nobody", "prompt=a")


def test_the_projection_may_be_stored_as_a_linear_layer_holds_it(saved, tmp_path):
    tensors, key = dict(original_tensors("sdxl")), "conditioner.embedders.1.model.text_projection"
    tensors[f"{key}.weight"] = tensors.pop(key).T.contiguous()
    save_file(tensors, tmp_path / "mix.safetensors")
    source, _, _ = opened(f"model.name={tmp_path / 'mix.safetensors'}", f"model.pipeline={saved('sdxl')}")
    expected = tiny.pipeline("sdxl").text_encoder_2
    torch.testing.assert_close(source.encoders(torch.float32)[1].state_dict(), expected.state_dict())

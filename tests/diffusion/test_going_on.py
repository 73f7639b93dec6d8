"""Going on from a LoRA or an embedding, merging, and drawing from a run."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

from snugpack import SnugpackError
from snugpack.diffusion.export import save_additions
from snugpack.diffusion.painter import Painter
from snugpack.diffusion.tensor_file import EMBEDDING, LORA
from snugpack.settings.diffusion import Pictures
from snugpack.settings.model import Lora
from tests.diffusion import original, tiny
from tests.diffusion.kit import PLAIN, UNET, snugpack, stock_picture
from tests.words import figures, refusal

DRAW = "generate.size=24x16", "generate.seed=7", "diffusion.pictures.steps=2"


def kohyas_lora(pipe, family, file):
    """Writes a LoCon in fp16 whose layers differ in rank, and adds it to the pipeline's weights by its definition."""
    torch.manual_seed(2)
    unet = original.original_unet(pipe.unet) if family == "sdxl" else dict(pipe.unet.named_modules())
    layers = {f"lora_unet_{name}": layer for name, layer in unet.items() if "block" in name and ".0.0" not in name[-4:]}
    encoders = {"te1": pipe.text_encoder, "te2": pipe.text_encoder_2} if family == "sdxl" else {"te": pipe.text_encoder}
    for short, encoder in encoders.items():
        named = ((name.removeprefix("text_model."), layer) for name, layer in encoder.named_modules())
        layers |= {f"lora_{short}_text_model_{name}": layer for name, layer in named if "layers" in name}
    tensors = {}
    for at, (name, layer) in enumerate(layers.items()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            rank, shape, key = 2 + at % 2, layer.weight.shape, name.replace(".", "_")
            down, up = (
                0.1 * torch.randn(each).half() for each in [(rank, *shape[1:]), (shape[0], rank, 1, 1)[: len(shape)]]
            )
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.5)}
            layer.weight.data += 1.5 / rank * (up.float().flatten(1) @ down.float().flatten(1)).reshape(shape)
    save_file(tensors, file)
    return file


def drawn(*words):
    return np.asarray(Image.open(figures("generate", *words, *DRAW)["pictures"][0])).astype(int)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_kohyas_lora_goes_on_with_every_layer_rank_and_alpha(rig, tmp_path, family):
    pipe = tiny.pipeline(family)
    file = kohyas_lora(pipe, family, tmp_path / "kohya.safetensors")
    rig, expected = rig(family, Lora(weights=str(file))), stock_picture(pipe)
    painter = Painter(source=rig.source, vae=rig.vae, prompts=rig.prompts, settings=Pictures(steps=2))
    assert abs(np.asarray(painter.paint(rig.model, "a cat", (24, 16), 7)) - expected).max() <= 1

    planner = rig.planner()
    rig.backward(planner, [planner.filler()])
    assert all(weight.grad is not None for weight in rig.model.parameters() if weight.requires_grad)
    save_additions(rig.model, None, tmp_path)
    assert len(load_file(tmp_path / LORA)) == len(load_file(file))
    stock = tiny.pipeline(family)
    stock.load_lora_weights(tmp_path, weight_name=LORA)
    assert abs(stock_picture(stock) - expected).max() <= 1


def test_a_lora_that_cannot_go_on_is_named(rig, tmp_path):
    file = str(kohyas_lora(tiny.pipeline("sd1"), "sd1", tmp_path / "kohya.safetensors"))
    save_file({"lora_unet_x.hada_w1_a": torch.ones(1)}, loha := tmp_path / "loha.safetensors")
    for family, lora, message in [
        ("sdxl", Lora(weights=file), "another family"),
        ("sd1", Lora(weights=file, rank=8), "which it keeps, but model.lora.rank=8"),
        ("sd1", Lora(weights=file, targets=["to_q"]), "Remove model.lora.targets"),
        ("sd1", Lora(weights=str(loha)), "holds lora_unet_x.hada_w1_a"),
    ]:
        with pytest.raises(SnugpackError, match=message):
            rig(family, lora)


def test_an_embedding_of_kohyas_goes_on_with_its_own_vectors(train, tmp_path):
    save_file({"emb_params": (start := torch.randn(3, 8).half())}, file := tmp_path / "pet.safetensors")
    words = (
        f"diffusion.embedding={file}",
        "diffusion.token=<pet>",
        "training.max_steps=1",
        "training.learning_rate=1e-3",
    )
    train("sd1", "run", *words)
    assert 0 < (load_file(tmp_path / "run" / EMBEDDING)["<pet>"] - start).abs().max() < 1.01e-3
    assert "another family" in train("sdxl", "other", *words)
    assert "has 3 vector(s)" in train("sd1", "other", *words, "diffusion.vectors=2")


def test_a_run_draws_what_diffusers_draws_and_another_goes_on_from_it(train, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = *PLAIN, "diffusion.token=<pet>", "training.max_steps=1", "data.max_pixels=8x8"
    train("sd1", "run", *words, "model.lora.rank=2", "diffusion.clip_skip=2", "training.learning_rate=30")
    pipe = DiffusionPipeline.from_pretrained(saved("sd1"))
    plain = stock_picture(pipe, "a cat")
    assert abs(drawn(f"model.name={saved('sd1')}", "prompt=a cat") - plain).max() <= 1
    pipe.load_lora_weights("run", weight_name=LORA)
    pipe.load_textual_inversion("run")
    pipe.text_encoder.encoder.layers = pipe.text_encoder.encoder.layers[:-1]
    expected = stock_picture(pipe, "a <pet>", negative_prompt="dog")
    assert abs(expected - plain).max() > 10
    again = "task=diffusion", f"model.name={saved('sd1')}", "training.output_dir=run"
    for how in ["model.name=run"], ["model.name=run/checkpoint-1"], ["run/recipe.yaml"], again:
        assert abs(drawn(*how, "prompt=a <pet>", "generate.negative_prompt=dog") - expected).max() <= 1
    assert len(list((tmp_path / "run" / "pictures").glob("seed-7*.png"))) == 4
    assert "multiple of 2" in refusal("generate", "model.name=run", "prompt=a", "generate.size=25x16")
    assert "Say what to draw" in refusal("generate", "model.name=run")

    assert "go on from it with model.lora.weights=run" in train("sd1", "next", "model.name=run")
    train("sd1", "next", *words, "model.lora.weights=run", "diffusion.embedding=run", "training.learning_rate=0")
    for name in LORA, EMBEDDING:
        torch.testing.assert_close(load_file(f"next/{name}"), load_file(f"run/{name}"), atol=0, rtol=0)


def test_a_whole_unet_draws_from_its_folder_and_its_checkpoint(train, saved, tmp_path):
    train("pixel", "run", *PLAIN, "training.max_steps=1")
    out = f"generate.out={tmp_path / 'x.png'}"
    done, checkpoint, base = (
        drawn(f"model.name={name}", out) for name in (tmp_path / "run", tmp_path / "run/checkpoint-1", saved("pixel"))
    )
    assert np.array_equal(done, checkpoint) and not np.array_equal(done, base)
    several = snugpack("generate", f"model.name={tmp_path / 'run'}", *DRAW, "generate.seed=6", "generate.count=2")
    assert [np.array_equal(Image.open(file), done) for file in several["pictures"]] == [False, True]


def test_merging_keeps_a_short_runs_update_under_bf16(train, saved, tmp_path):
    words = "model.lora.rank=2", "model.lora.merge=true", "training.bf16=true", "training.use_cpu=true"
    train("sd1", "run", *words, "training.max_steps=1", "data.max_pixels=8x8")
    pipe = DiffusionPipeline.from_pretrained(saved("sd1"))
    pipe.load_lora_weights(tmp_path / "run", weight_name=LORA)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    base, merged = load_file(saved("sd1") / UNET), load_file(tmp_path / "run" / "merged" / UNET)
    update, error = (
        torch.cat([(t - other[k]).flatten() for k, t in pipe.unet.state_dict().items()]) for other in (base, merged)
    )
    assert error.norm() < 1e-3 * update.norm()
    encoder = DiffusionPipeline.from_pretrained(tmp_path / "run" / "merged").text_encoder
    torch.testing.assert_close(encoder.state_dict(), pipe.text_encoder.state_dict(), atol=1e-7, rtol=0)

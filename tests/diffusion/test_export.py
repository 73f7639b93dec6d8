import re

import numpy as np
import pytest
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

from snugpack import SnugpackError
from snugpack.diffusion.export import save_additions, save_pipeline
from snugpack.diffusion.painter import Painter
from snugpack.diffusion.tensor_file import LORA
from snugpack.settings.diffusion import Pictures
from snugpack.settings.model import Lora
from tests.diffusion.kit import stock_picture

WIDE = [
    "to_q",
    "to_out.0",
    "ff.net.0.proj",
    "ff.net.2",
    "proj_in",
    "proj_out",
    "conv1",
    "conv2",
    "v_proj",
    "out_proj",
    "fc1",
    "fc2",
]


def ours(rig):
    painter = Painter(source=rig.source, vae=rig.vae, prompts=rig.prompts, settings=Pictures(steps=2))
    return np.asarray(painter.paint(rig.model, "a cat", (24, 16), 7)).astype(int)


@pytest.mark.parametrize(
    ("family", "targets"), [("sd1", None), ("sd1", WIDE), ("sd2", ["to_v", "fc1"]), ("sdxl", WIDE)]
)
def test_diffusers_draws_our_picture_from_the_lora_file(rig, saved, tmp_path, family, targets):
    rig, pipe = rig(family, Lora(rank=2, alpha=7.5, targets=targets)), DiffusionPipeline.from_pretrained(saved(family))
    save_additions(rig.model, None, tmp_path)
    before = stock_picture(pipe)
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    assert abs(stock_picture(pipe) - ours(rig)).max() <= 1
    assert abs(before - ours(rig)).max() > 10


@pytest.mark.parametrize(("family", "encoders"), [("sd1", ["te"]), ("sdxl", ["te1", "te2"])])
def test_a_lora_has_kohyas_names_and_its_true_alpha(rig, tmp_path, family, encoders):
    save_additions(rig(family, Lora(rank=2, alpha=7.5)).model, None, tmp_path)
    tensors = load_file(tmp_path / LORA)
    layers = {key.split(".")[0] for key in tensors}
    assert set(tensors) == {
        f"{layer}.{end}" for layer in layers for end in ("lora_down.weight", "lora_up.weight", "alpha")
    }
    assert {tensors[f"{layer}.alpha"].item() for layer in layers} == {7.5}
    unet = r"unet_((down|up)_blocks_\d|mid_block)_attentions_\d_transformer_blocks_0_attn[12]_to_(q|k|v|out_0)"
    text = r"te\d?_text_model_encoder_layers_\d_self_attn_(q|k|v|out)_proj"
    assert all(re.fullmatch(f"lora_({unet}|{text})", layer) for layer in layers)
    assert {layer.split("_")[1] for layer in layers} == {"unet", *encoders}


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_merged_pipeline_draws_our_picture_and_leaves_the_model_alone(rig, tmp_path, family):
    rig = rig(family, Lora(rank=2, alpha=7.5))
    picture = ours(rig)
    save_pipeline(rig.model, rig.source, rig.vae, tmp_path / "merged")
    assert abs(stock_picture(DiffusionPipeline.from_pretrained(tmp_path / "merged")) - picture).max() <= 1
    assert np.array_equal(ours(rig), picture)


@pytest.mark.parametrize(("targets", "message"), [(["to_q", "to_z"], "is called to_z"), (["q_proj"], "add out_proj")])
def test_targets_that_would_be_lost_are_refused(rig, targets, message):
    with pytest.raises(SnugpackError, match=message):
        rig("sd1", Lora(rank=2, targets=targets))

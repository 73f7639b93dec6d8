"""Tiny random pipelines, and folders of images for them."""

import string

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

SIZES = [(16, 16)] * 3 + [(24, 16)] * 4 + [(16, 20)] * 3


def tokenizer(pad):
    """Letters, and then the two marks as the highest ids, as in CLIP's own vocabulary."""
    letters = "!," + string.ascii_lowercase + string.digits
    words = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({word: at for at, word in enumerate(words)}, [], pad_token=pad, model_max_length=32)


def encoder(kind, width):
    # Published checkpoints have these three ids wrong in just this way.
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": width, "intermediate_size": 16, "projection_dim": 8, "max_position_embeddings": 32}
    return kind(CLIPTextConfig(vocab_size=78, num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def pipeline(family, width=8):
    """One of pixel, sd1, sd2 (which predicts velocity) and sdxl."""
    torch.manual_seed(0)
    shape = {"block_out_channels": (width, 2 * width), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
    if family == "pixel":
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        return DDPMPipeline(UNet2DModel(**shape, **blocks), DDPMScheduler())
    shape |= {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "attention_head_dim": 2,
        "use_linear_projection": family != "sd1",
    }
    prediction = "v_prediction" if family == "sd2" else "epsilon"
    parts = {
        "vae": AutoencoderKL(
            block_out_channels=(4, 4),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            norm_num_groups=2,
        ),
        "scheduler": DDIMScheduler(
            beta_schedule="scaled_linear", clip_sample=False, steps_offset=1, prediction_type=prediction
        ),
        "text_encoder": encoder(CLIPTextModel, 8),
        "tokenizer": tokenizer("!" if family == "sd2" else "<|endoftext|>"),
    }
    if family == "sdxl":
        added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + 8}
        unet = UNet2DConditionModel(**shape, **added, addition_embed_type="text_time", cross_attention_dim=20)
        second = {"text_encoder_2": encoder(CLIPTextModelWithProjection, 12), "tokenizer_2": tokenizer("!")}
        return StableDiffusionXLPipeline(unet=unet, **parts, **second)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return StableDiffusionPipeline(unet=UNet2DConditionModel(**shape, cross_attention_dim=8), **parts, **unchecked)


def write_images(folder, sizes=SIZES, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for at, (width, height) in enumerate(sizes):
        Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(folder / f"{at}.png")
        (folder / f"{at}.txt").write_text(f"a cat {at}")
    return folder

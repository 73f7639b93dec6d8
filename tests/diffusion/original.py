"""A tiny pipeline under the names of the original Stable Diffusion code, as single-file checkpoints have them."""

import re

import torch

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


def renamed(name, replacements):
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name


def original_unet(unet):
    """The same modules in the original's lists, which give them their names."""
    inputs, outputs = [[unet.conv_in]], []
    for blocks, found in (unet.down_blocks, inputs), (unet.up_blocks, outputs):
        for block in blocks:
            found += [
                [resnet, *getattr(block, "attentions", [])[at : at + 1]] for at, resnet in enumerate(block.resnets)
            ]
            if getattr(block, "downsamplers", None):
                found.append([torch.nn.ModuleDict({"op": block.downsamplers[0].conv})])
            found[-1] += getattr(block, "upsamplers", None) or []
    mid, row = unet.mid_block, torch.nn.ModuleList
    parts = {
        "input_blocks": row(map(row, inputs)),
        "middle_block": row([mid.resnets[0], mid.attentions[0], mid.resnets[1]]),
        "output_blocks": row(map(row, outputs)),
        "time_embed": row([unet.time_embedding.linear_1, None, unet.time_embedding.linear_2]),
        "out": row([unet.conv_norm_out, None, unet.conv_out]),
    }
    if unet.config.addition_embed_type:
        parts["label_emb"] = row([row([unet.add_embedding.linear_1, None, unet.add_embedding.linear_2])])
    modules = torch.nn.ModuleDict(parts).named_modules()
    return {name if "transformer_blocks" in name else renamed(name, RESNET): module for name, module in modules}


def original_vae(vae):
    tensors, levels = {}, len(vae.config.block_out_channels)
    for name, tensor in vae.state_dict().items():
        name = re.sub(r"up_blocks\.(\d)", lambda match: f"up.{levels - 1 - int(match[1])}", name)
        name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}", name)
        changes = {"down_blocks": "down", "resnets": "block", "samplers.0": "sample", "conv_norm_out": "norm_out"}
        changes |= {"mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out", "to_": ""}
        tensors[renamed(name, changes)] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    return tensors


def clip(encoder):
    return {"text_model." + name.removeprefix("text_model."): each for name, each in encoder.state_dict().items()}


def open_clip(encoder):
    state = {renamed(name.removeprefix("text_model."), OPEN_CLIP): each for name, each in encoder.state_dict().items()}
    for name in [name for name in state if ".q_proj." in name]:
        fused = [state.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(fused)
    if "text_projection.weight" in state:
        state["text_projection"] = state.pop("text_projection.weight").T
    return state


def tensors(pipe, family):
    modules = original_unet(pipe.unet).items()
    unet = {
        f"{name}.{key}": each.data for name, module in modules for key, each in module.named_parameters(recurse=False)
    }
    parts = {"model.diffusion_model": unet, "first_stage_model": original_vae(pipe.vae)}
    if family == "sdxl":
        parts["conditioner.embedders.0.transformer"] = clip(pipe.text_encoder)
        parts["conditioner.embedders.1.model"] = open_clip(pipe.text_encoder_2)
    elif family == "sd2":
        parts["cond_stage_model.model"] = open_clip(pipe.text_encoder)
    else:
        parts["cond_stage_model.transformer"] = clip(pipe.text_encoder)
    return {f"{prefix}.{name}": each.contiguous() for prefix, part in parts.items() for name, each in part.items()}

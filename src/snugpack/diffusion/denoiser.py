"""The UNet and its text encoders as one module, so that a pass is one call."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.errors import SnugpackError
from snugpack.settings.diffusion import Diffusion
from snugpack.settings.model import Lora

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "q_proj", "k_proj", "v_proj", "out_proj")
# The parts whose layers have names that diffusers, AUTOMATIC1111 and ComfyUI all understand.
_PORTABLE = (".attentions.", ".resnets.", "encoder.layers.")


class NewWord(nn.Module):
    """A frozen token table, and trained vectors for the ids -1, -2, and so on."""

    def __init__(self, table: nn.Embedding, start_from: Sequence[int]) -> None:
        super().__init__()
        self.table = table
        self.vectors = nn.Parameter(table.weight.detach()[list(start_from)].float())

    def forward(self, ids: Tensor) -> Tensor:
        known = self.table(ids.clamp(min=0))
        new = nn.functional.embedding((-1 - ids).clamp(min=0), self.vectors)
        return torch.where(ids[..., None] < 0, new.to(known.dtype), known)


class Denoiser(nn.Module):
    """Predicts noise, or velocity. Its state holds the trained weights only, which keeps a LoRA's checkpoints small."""

    def __init__(self, unet: nn.Module, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.unet: Any = unet
        self.encoders: Any = nn.ModuleList(encoders)
        self.register_state_dict_post_hook(_leave_out_frozen)
        self.register_load_state_dict_pre_hook(_fill_in_frozen)

    def forward(self, noisy: Tensor, timesteps: Tensor, ids: Tensor, frames: Tensor) -> Tensor:
        """``ids`` is [images, encoders, tokens]. ``frames`` is [images, 6]: SDXL's source size, crop and size."""
        noisy = noisy.to(self.unet.dtype)
        if not self.encoders:
            return self.unet(noisy, timesteps).sample
        if len(self.encoders) == 1:
            return self.unet(noisy, timesteps, self.encoders[0](ids[:, 0]).last_hidden_state).sample
        read = [encoder(ids[:, at], output_hidden_states=True) for at, encoder in enumerate(self.encoders)]
        text = torch.cat([output.hidden_states[-2] for output in read], dim=-1)
        added = {"text_embeds": read[1].text_embeds, "time_ids": frames}
        return self.unet(noisy, timesteps, text, added_cond_kwargs=added).sample

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.unet.enable_gradient_checkpointing()

    gradient_checkpointing_enable = activation_checkpointing_enable  # the name that older transformers call


def _leave_out_frozen(module: Denoiser, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in _frozen(module, prefix):
        state.pop(name, None)


def _fill_in_frozen(module: Denoiser, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    ours, theirs = ({(k, v.shape) for k, v in each.items()} for each in (module.state_dict(prefix=prefix), state))
    if differing := ours ^ theirs:
        raise SnugpackError(
            f"The checkpoint trained other weights than these settings do, such as {min(differing)[0]}. "
            "Restore model.lora, diffusion.token and diffusion.vectors, or start a new run."
        )
    state.update(_frozen(module, prefix))


def _frozen(module: Denoiser, prefix: str) -> dict[str, Tensor]:
    return {prefix + name: weight for name, weight in module.named_parameters() if not weight.requires_grad}


def load_denoiser(source: Pretrained, settings: Diffusion, prompts: Prompts | None, frozen: torch.dtype) -> Denoiser:
    """Train a new word, a LoRA, or both; with neither, the whole UNet. Trained weights are float32."""
    lora = source.settings.lora
    whole = not lora.rank and not settings.token
    model = Denoiser(source.unet(torch.float32 if whole else frozen), source.encoders(frozen))
    model.requires_grad_(False)
    model.unet.requires_grad_(whole)
    if lora.rank:
        _add_lora(model, lora)
    if settings.token and prompts:
        for encoder, words in zip(model.encoders, prompts.words(settings.init_text), strict=True):
            if min(words) < 0:
                raise SnugpackError("diffusion.init_text must hold words the model knows, not diffusion.token.")
            start_from = [words[vector % len(words)] for vector in range(settings.vectors)]
            encoder.set_input_embeddings(NewWord(encoder.get_input_embeddings(), start_from))
    return model


def _add_lora(model: Denoiser, lora: Lora) -> None:
    if others := sorted(lora.given().keys() - {"rank", "alpha", "targets", "merge"}):
        raise SnugpackError(f"model.lora.{others[0]} is for models of text, not for task=diffusion. Remove it.")
    targets, matched = lora.targets or _ATTENTION, set()
    for part in model.unet, *model.encoders:
        layers = [n for n, layer in part.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        layers = [name for name in layers if any(portable in name for portable in _PORTABLE)]
        if len(model.encoders) == 2 and part is model.encoders[0]:  # SDXL never reads this encoder's last layer.
            layers = [name for name in layers if f"layers.{part.config.num_hidden_layers - 1}." not in name]
        chosen = {name: target for name in layers for target in targets if f".{name}".endswith(f".{target}")}
        matched |= set(chosen.values())
        if any(".self_attn." in name for name in chosen) and not any(name.endswith(".out_proj") for name in chosen):
            raise SnugpackError(
                "model.lora.targets: add out_proj. Without it, diffusers skips q_proj, k_proj and v_proj when it loads."
            )
        if chosen:
            alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
            inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=list(chosen)), part)
    if unknown := [target for target in lora.targets or () if target not in matched]:
        raise SnugpackError(
            f"model.lora.targets: no layer in the attention, residual or text blocks is called {unknown[0]}. "
            f"The default is {','.join(_ATTENTION)}."
        )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()

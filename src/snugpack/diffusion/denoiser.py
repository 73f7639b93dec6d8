"""The UNet and its text encoders as one module, so that a pass is one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.diffusion.embedding import add_word
from snugpack.diffusion.lora import add_lora
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.errors import SnugpackError
from snugpack.settings.diffusion import Diffusion


class Denoiser(nn.Module):
    """Predicts noise, or velocity. Its state holds the trained weights only, which keeps a LoRA's checkpoints small."""

    def __init__(self, unet: nn.Module, encoders: Sequence[nn.Module], *, context: int = 77, skipped: int = 0) -> None:
        """An encoder reads ``context`` ids at once. A lone one's last ``skipped`` layers are not used."""
        super().__init__()
        self.unet: Any = unet
        self.encoders: Any = nn.ModuleList(encoders)
        self._context, self._skipped = context, skipped
        self.register_state_dict_post_hook(_leave_out_frozen)
        self.register_load_state_dict_pre_hook(_fill_in_frozen)

    def forward(self, noisy: Tensor, timesteps: Tensor, ids: Tensor, frames: Tensor) -> Tensor:
        """``ids`` is [images, encoders, tokens]. ``frames`` is [images, 6]: SDXL's source size, crop and size."""
        noisy, images = noisy.to(self.unet.dtype), len(ids)
        if not self.encoders:
            return self.unet(noisy, timesteps).sample
        chunks = [row.reshape(-1, self._context) for row in ids.unbind(1)]
        if len(self.encoders) == 1:
            return self.unet(noisy, timesteps, _joined(self._text(chunks[0]), images)).sample
        read = [encoder(own, output_hidden_states=True) for encoder, own in zip(self.encoders, chunks, strict=True)]
        text = torch.cat([output.hidden_states[-2] for output in read], dim=-1)
        added = {"text_embeds": read[1].text_embeds[:: len(text) // images], "time_ids": frames}  # the first chunk's
        return self.unet(noisy, timesteps, _joined(text, images), added_cond_kwargs=added).sample

    def _text(self, ids: Tensor) -> Tensor:
        encoder = self.encoders[0]
        if not self._skipped:
            return encoder(ids).last_hidden_state
        states = encoder(ids, output_hidden_states=True).hidden_states[-1 - self._skipped]
        return getattr(encoder, "text_model", encoder).final_layer_norm(states)

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.unet.enable_gradient_checkpointing()

    gradient_checkpointing_enable = activation_checkpointing_enable  # the name that older transformers call


def _joined(states: Tensor, images: int) -> Tensor:
    """Return each image's chunks as one text, as kohya's scripts join them: ``<a b> <c d>`` gives ``<a b c d>``."""
    if len(states) == images:
        return states
    chunks = states.unflatten(0, (images, -1))  # [images, chunks, context, width]
    return torch.cat([chunks[:, 0, :1], chunks[:, :, 1:-1].flatten(1, 2), chunks[:, -1, -1:]], dim=1)


def _leave_out_frozen(module: Denoiser, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in _frozen(module, prefix):
        state.pop(name, None)


def _fill_in_frozen(module: Denoiser, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    ours, theirs = ({(k, v.shape) for k, v in each.items()} for each in (module.state_dict(prefix=prefix), state))
    differing = ours ^ theirs
    if differing:
        raise SnugpackError(
            f"The checkpoint trained other weights than these settings do, such as {min(differing)[0]}. "
            "Restore model.lora, diffusion.token and diffusion.vectors, or start a new run."
        )
    state.update(_frozen(module, prefix))


def _frozen(module: Denoiser, prefix: str) -> dict[str, Tensor]:
    return {prefix + name: weight for name, weight in module.named_parameters() if not weight.requires_grad}


def load_denoiser(source: Pretrained, settings: Diffusion, prompts: Prompts | None, frozen: torch.dtype) -> Denoiser:
    """Train a new word, a LoRA, or both; with neither, the whole UNet. Trained weights are float32."""
    adapted = source.settings.uses_lora
    whole = not adapted and not settings.token
    unet, encoders = source.unet(torch.float32 if whole else frozen), source.encoders(frozen)
    unread = source.unread_layers(settings.clip_skip)
    model = Denoiser(unet, encoders, context=prompts.chunk + 2 if prompts else 0, skipped=sum(unread))
    model.requires_grad_(False)
    model.unet.requires_grad_(whole)
    if adapted:
        add_lora(unet, encoders, unread, source.settings.lora)
    if settings.token and prompts:
        add_word(encoders, settings, prompts)
    return model

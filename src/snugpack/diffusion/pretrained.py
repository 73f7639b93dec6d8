"""A diffusers pipeline on disk or on the hub, read one part at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
import transformers

from snugpack.errors import SnugpackError, nearest
from snugpack.settings.model import Model

_CPU_FLOATS = 3 * 2**18
_ENCODERS = {
    "DDPMPipeline": {},
    "DDIMPipeline": {},
    "StableDiffusionPipeline": {"text_encoder": "CLIPTextModel"},
    "StableDiffusionXLPipeline": {"text_encoder": "CLIPTextModel", "text_encoder_2": "CLIPTextModelWithProjection"},
}


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    """Opening one reads configurations only; weights are loaded by the methods that return a network."""

    settings: Model
    pipeline: str
    unet_folder: str | None
    unet_config: dict[str, Any]
    vae_config: dict[str, Any] | None
    scheduler_config: dict[str, Any]

    @classmethod
    def open(cls, settings: Model) -> Self:
        name = str(settings.name)
        if Path(name).is_file():
            raise SnugpackError(
                f"model.name={name} is one file, but a diffusers folder is needed. Convert it once, as in "
                "StableDiffusionPipeline.from_single_file(FILE).save_pretrained(FOLDER)."
            )
        if settings.quantize:
            raise SnugpackError("model.quantize is not available for task=diffusion. Try training.bf16=true.")

        def config(kind: Any, folder: str | None) -> dict[str, Any]:
            return dict(kind.load_config(name, subfolder=folder, cache_dir=settings.cache_dir))

        with _loading(name):
            index = config(diffusers.DiffusionPipeline, None)
            pipeline = str(index.get("_class_name"))
            if pipeline not in _ENCODERS:
                raise SnugpackError(f"model.name={name} is a {pipeline}. These can be trained: {', '.join(_ENCODERS)}.")
            latent = bool(_ENCODERS[pipeline])
            try:
                folder, unet = "unet", config(diffusers.UNet2DModel, "unet")
            except OSError:
                if latent:
                    raise
                # The first pixel models were published with all their files in one folder.
                folder, unet = "", config(diffusers.UNet2DModel, None)
            source = cls(
                settings=settings,
                pipeline=pipeline,
                unet_folder=folder or None,
                unet_config=unet | settings.config,
                vae_config=config(diffusers.AutoencoderKL, "vae") if latent else None,
                scheduler_config=config(diffusers.DDPMScheduler, "scheduler" if folder else None),
            )
        if unknown := sorted(settings.config.keys() - unet.keys() - {"dropout"}):
            raise SnugpackError(f"model.config.{unknown[0]} is not a setting of the UNet.{nearest(unknown[0], unet)}")
        source._check()
        return source

    def _check(self) -> None:
        name, unet = self.settings.name, self.unet_config
        if self.prediction not in ("epsilon", "v_prediction"):
            raise SnugpackError(f"{name} predicts {self.prediction!r}. Only epsilon and v_prediction can be trained.")
        channels = (self.vae_config.get("latent_channels", 4),) if self.vae_config else (1, 3)
        if unet["in_channels"] != unet["out_channels"] or unet["in_channels"] not in channels:
            raise SnugpackError(
                f"{name} takes {unet['in_channels']} channels and returns {unet['out_channels']}. "
                "Models for inpainting, depth or upscaling, and those that learn their variance, cannot be trained."
            )
        if unet.get("num_class_embeds") or unet.get("class_embed_type"):
            raise SnugpackError(f"{name} is conditioned on class labels, which task=diffusion does not read.")

    @property
    def prediction(self) -> str:
        return self.scheduler_config.get("prediction_type", "epsilon")

    @property
    def latent_side(self) -> int:
        """The pixels along one side of a latent."""
        return 2 ** (len(self.vae_config["block_out_channels"]) - 1) if self.vae_config else 1

    @property
    def least_side(self) -> int:
        """The side that the UNet's deepest level sees as one cell."""
        return self.latent_side * 2 ** (len(self.unet_config["block_out_channels"]) - 1)

    @property
    def snap(self) -> int:
        """Stable Diffusion's UNet takes latents of any size, but a pixel model must be able to halve its input."""
        return self.latent_side if self.vae_config else self.least_side

    @property
    def cpu_budget(self) -> int:
        """Once one layer's output overflows a CPU's cache, a larger pass is slower for each image."""
        return _CPU_FLOATS * self.latent_side**2 // self.unet_config["block_out_channels"][0]

    @property
    def encoder_names(self) -> list[str]:
        return list(_ENCODERS[self.pipeline])

    def scheduler(self) -> Any:
        return diffusers.DDPMScheduler.from_config(self.scheduler_config)

    def tokenizers(self) -> list[Any]:
        folders = [name.replace("text_encoder", "tokenizer") for name in self.encoder_names]
        tokenizers = [self._load(transformers.CLIPTokenizer, folder) for folder in folders]
        for tokenizer, name in zip(tokenizers, self.encoder_names, strict=True):
            positions = self._load(transformers.CLIPTextConfig, name).max_position_embeddings
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        return tokenizers

    def unet(self, dtype: torch.dtype) -> Any:
        kind = diffusers.UNet2DConditionModel if self.vae_config else diffusers.UNet2DModel
        if self.settings.init == "random":
            return kind.from_config(self.unet_config).type(dtype)
        return self._load(kind, self.unet_folder, use_safetensors=True, torch_dtype=dtype, **self.settings.config)

    def vae(self) -> Any:
        """Always in float32: SDXL's overflows in float16."""
        if self.vae_config is None:
            return None
        if self.settings.init == "random":
            return diffusers.AutoencoderKL.from_config(self.vae_config).eval()
        return self._load(diffusers.AutoencoderKL, "vae", use_safetensors=True, torch_dtype=torch.float32)

    def encoders(self, dtype: torch.dtype) -> list[Any]:
        kinds = {folder: getattr(transformers, kind) for folder, kind in _ENCODERS[self.pipeline].items()}
        if self.settings.init == "random":
            return [kind(self._load(transformers.CLIPTextConfig, folder)).to(dtype) for folder, kind in kinds.items()]
        return [self._load(kind, folder, use_safetensors=True, dtype=dtype) for folder, kind in kinds.items()]

    def _load(self, kind: Any, folder: str | None, **options: Any) -> Any:
        name = str(self.settings.name)
        with _loading(name):
            return kind.from_pretrained(name, subfolder=folder, cache_dir=self.settings.cache_dir, **options)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # diffusers passes it, not the user
            yield
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise SnugpackError(
            f"model.name={name} is not a diffusers pipeline with safetensors weights: {reason}"
        ) from error

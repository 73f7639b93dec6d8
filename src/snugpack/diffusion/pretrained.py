"""A diffusers pipeline on disk or on the hub, or a single-file checkpoint, read one part at a time."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
import transformers

from snugpack.diffusion.prediction import check_scheduler
from snugpack.diffusion.single_file import SingleFile
from snugpack.diffusion.tensor_file import EMBEDDING, LORA, is_file_name
from snugpack.errors import SnugpackError, first_line, nearest
from snugpack.private.models import CLASS_NAME
from snugpack.settings.diffusion import parse_size
from snugpack.settings.model import Model
from snugpack.vision.pixels import Size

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
    configs: str  # the pipeline's folder or hub name
    single: SingleFile | None  # where the weights are, if not there
    pipeline: str
    unet_folder: str | None
    unet_config: dict[str, Any]
    vae_config: dict[str, Any] | None
    scheduler_config: dict[str, Any]

    @classmethod
    def open(cls, settings: Model) -> Self:
        name, single = os.path.expanduser(str(settings.name)), None
        if settings.quantize:
            raise SnugpackError("model.quantize is not available for task=diffusion. Try training.bf16=true.")
        if is_file_name(name):
            single = SingleFile.open(settings)
            name = str(single.configs)
        elif settings.pipeline:
            raise SnugpackError(f"model.pipeline is for a single-file checkpoint, and {name} is not one. Remove it.")
        else:
            _refuse_additions(name)

        def config(kind: Any, folder: str | None) -> dict[str, Any]:
            return dict(kind.load_config(name, subfolder=folder, cache_dir=settings.cache_dir))

        with _loading(name, single):
            index = config(diffusers.DiffusionPipeline, None)
            pipeline = str(index.get(CLASS_NAME))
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
            scheduler = config(diffusers.DDPMScheduler, "scheduler" if folder else None)
            source = cls(
                settings=settings,
                configs=name,
                single=single,
                pipeline=pipeline,
                unet_folder=folder or None,
                unet_config=unet | settings.config,
                vae_config=config(diffusers.AutoencoderKL, "vae") if latent else None,
                scheduler_config=scheduler,
            )
        unknown = sorted(settings.config.keys() - unet.keys() - {"dropout"})
        if unknown:
            raise SnugpackError(f"model.config.{unknown[0]} is not a setting of the UNet.{nearest(unknown[0], unet)}")
        for kind in filter(None, (scheduler.get(CLASS_NAME), (index.get("scheduler") or [None])[-1])):
            check_scheduler(f"model.name={settings.name}", kind, scheduler)
        source._check()
        return source.scheduled(**single.scheduler_changes()) if single else source

    def scheduled(self, **changes: Any) -> Self:
        """Return this model with other values in the scheduler's configuration. ``None`` changes nothing."""
        changes = {key: value for key, value in changes.items() if value is not None}
        if changes.get("rescale_betas_zero_snr"):  # not every scheduler can, and drawing must start from pure noise
            changes |= {CLASS_NAME: "DDIMScheduler", "timestep_spacing": "trailing"}
            changes |= {"clip_sample": False} if self.vae_config else {}
        return replace(self, scheduler_config=self.scheduler_config | changes)

    def _check(self) -> None:
        name, unet = self.settings.name, self.unet_config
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
    def trained_at(self) -> Size | None:
        if self.single and (size := parse_size(self.single.file.metadata.get("modelspec.resolution", ""))):
            return size
        cells = self.unet_config.get("sample_size")
        if cells is None:
            return None
        if self.single and (self.single.family, self.prediction, cells) == ("v2", "epsilon", 96):
            cells = 64  # Stable Diffusion 2's base model, described by the configuration of the larger one
        height, width = (cells, cells) if isinstance(cells, int) else cells
        return width * self.latent_side, height * self.latent_side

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

    def unread_layers(self, clip_skip: int | None) -> list[int]:
        """Return for each text encoder how many of its last layers the UNet gets nothing from."""
        if len(self.encoder_names) == 2:
            if clip_skip not in (None, 2):
                raise SnugpackError("SDXL always reads the layer before the last. Remove diffusion.clip_skip.")
            return [1, 0]  # the second one's last layer gives the pooled embedding
        if clip_skip and clip_skip > (
            depth := self._load(transformers.CLIPTextConfig, "text_encoder").num_hidden_layers
        ):
            raise SnugpackError(f"diffusion.clip_skip={clip_skip} must be 1 to {depth}, the text encoder's layers.")
        return [(clip_skip or 1) - 1] * len(self.encoder_names)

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
        return self._network(kind, self.unet_folder, dtype, **self.settings.config)

    def vae(self) -> Any:
        """Always in float32: SDXL's overflows in float16."""
        if self.vae_config is None:
            return None
        if self.settings.init == "random":
            return diffusers.AutoencoderKL.from_config(self.vae_config).eval()
        return self._network(diffusers.AutoencoderKL, "vae", torch.float32)

    def encoders(self, dtype: torch.dtype) -> list[Any]:
        kinds = {folder: getattr(transformers, kind) for folder, kind in _ENCODERS[self.pipeline].items()}
        if self.settings.init == "random":
            return [kind(self._load(transformers.CLIPTextConfig, folder)).to(dtype) for folder, kind in kinds.items()]
        return [self._network(kind, folder, dtype) for folder, kind in kinds.items()]

    def _network(self, kind: Any, folder: str | None, dtype: torch.dtype, **changes: Any) -> Any:
        """From the ordinary files, or else from those of the ``fp16`` variant."""
        if self.single:
            return self.single.load(kind, str(folder), dtype, **changes)
        options = {
            "dtype" if "text_encoder" in str(folder) else "torch_dtype": dtype,
            "use_safetensors": True,
            **changes,
        }
        if os.path.isdir(self.configs):
            halves = ["fp16" in file.name for file in Path(self.configs, folder or "").glob("*.safetensors")]
            return self._load(kind, folder, variant="fp16" if halves and all(halves) else None, **options)
        try:
            return self._load(kind, folder, **options)
        except SnugpackError as error:
            with suppress(SnugpackError):
                return self._load(kind, folder, variant="fp16", **options)
            raise error

    def _load(self, kind: Any, folder: str | None, **options: Any) -> Any:
        with _loading(self.configs, self.single):
            return kind.from_pretrained(self.configs, subfolder=folder, cache_dir=self.settings.cache_dir, **options)


def _refuse_additions(name: str) -> None:
    """A run that trained a LoRA or a word has left only those."""
    for file, kind, key in (LORA, "a LoRA", "model.lora.weights"), (EMBEDDING, "an embedding", "diffusion.embedding"):
        if Path(name, file).is_file() and not Path(name, "model_index.json").exists():
            raise SnugpackError(
                f"model.name={name} holds {kind}. Set model.name to the model that it was trained on, "
                f"and go on from it with {key}={name}."
            )


@contextmanager
def _loading(name: str, single: SingleFile | None) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # diffusers passes it, not the user
            yield
    except OSError as error:
        reason = first_line(error)
        if single:
            raise SnugpackError(f"{name} lacks a file that {single.file.named} needs: {reason}") from error
        raise SnugpackError(
            f"model.name={name} is not a diffusers pipeline with safetensors weights: {reason}"
        ) from error

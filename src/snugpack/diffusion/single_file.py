"""A checkpoint in one file, with the original names of Stable Diffusion 1.x, 2.x or SDXL.

Such a file has weights only. Configurations and tokenizers come from a pipeline of the same layout.
"""

import logging
import re
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download

from snugpack.diffusion.tensor_file import A_CHECKPOINT, A_LORA, AN_EMBEDDING, UNET, TensorFile
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.private.models import single_file_tools
from snugpack.settings.model import Model

_INDEX, _VAE = "model_index.json", "first_stage_model."
_FAMILIES = {  # by diffusers' name: what people call it, and where the file keeps each text encoder
    "v1": ("Stable Diffusion 1.x", ["cond_stage_model.transformer."]),
    "v2": ("Stable Diffusion 2.x", ["cond_stage_model.model."]),
    "xl_base": ("SDXL", ["conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."]),
}
_CASTS = logging.getLogger("diffusers.models.modeling_utils")
_GO_ON = {A_LORA: "model.lora.weights", AN_EMBEDDING: "diffusion.embedding"}
_WANTED = "Name a whole checkpoint of Stable Diffusion 1.x, 2.x or SDXL."
# Many merges descend from a file whose text encoder lacks a level in its names.
_SHORT_NAME = re.compile(r"^(cond_stage_model\.transformer\.)(?=embeddings|encoder|final_layer_norm)")


@dataclass(frozen=True)
class SingleFile:
    file: TensorFile
    family: str
    configs: Path

    @classmethod
    def open(cls, settings: Model) -> Self:
        file = TensorFile.open("model.name", str(settings.name))
        family = _family(file)
        return cls(file, family, _configs(file, family, settings))

    @property
    def says_velocity(self) -> bool:
        """By ComfyUI's marker, by kohya's metadata, or by AUTOMATIC1111's YAML file beside it."""
        metadata, beside = self.file.metadata, self.file.path.with_suffix(".yaml")
        return (
            "v_pred" in self.file.shapes
            or metadata.get("modelspec.prediction_type", "").lower().startswith("v")
            or (beside.is_file() and bool(re.search(rb"(?m)^\s*parameterization:\s*['\"]?v\b", beside.read_bytes())))
        )

    def scheduler_changes(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"rescale_betas_zero_snr": True} if "ztsnr" in self.file.shapes else {}
        if self.says_velocity:
            changes["prediction_type"] = "v_prediction"
        elif self.file.metadata.get("modelspec.prediction_type") == "epsilon":
            changes["prediction_type"] = "epsilon"
        return changes

    def load(self, kind: Any, part: str, dtype: torch.dtype, **changes: Any) -> Any:
        """Return one part, by diffusers' loader. It sees that part's tensors alone, so the others are never read."""
        prefix = {"unet": UNET, "vae": _VAE}.get(part) or _FAMILIES[self.family][1][part.endswith("_2")]
        stored = self.file.read(key for key in self.file.shapes if key.startswith(prefix))
        tensors = {_SHORT_NAME.sub(r"\1text_model.", key): tensor for key, tensor in stored.items()}
        if f"{prefix}text_projection.weight" in tensors:  # as a linear layer holds it, and not as OpenCLIP does
            tensors.setdefault(f"{prefix}text_projection", tensors.pop(f"{prefix}text_projection.weight").T)
        options = {"config": str(self.configs), "subfolder": part, "torch_dtype": dtype}
        _CASTS.addFilter(_names_a_module)
        try:
            if part.startswith("text_encoder"):
                network = single_file_tools().create_diffusers_clip_model_from_ldm(kind, tensors, **options)
            else:
                network = kind.from_single_file(tensors, **options, **changes)
        except (ValueError, KeyError, NotImplementedError) as error:
            raise self._misfit(part, str(error).split(". If you want")[0].strip()) from error
        finally:
            _CASTS.removeFilter(_names_a_module)
        # The loader passes over tensors that are missing, and those that the configuration has no place for.
        absent = [name for name, weight in network.named_parameters() if weight.is_meta]
        if absent:
            raise self._misfit(part, f"it lacks {absent[0]}")
        if part == "unet" and network.num_parameters() != sum(prod(self.file.shapes[key]) for key in stored):
            raise self._misfit(part, "it has more weights")
        return network

    def _misfit(self, part: str, reason: str) -> SnugpackError:
        return SnugpackError(
            f"{self.file.named} does not fit the {part} that {self.configs} describes: {reason}. "
            "Set model.pipeline to a pipeline of this file's layout, or download the file again."
        )


def _names_a_module(record: logging.LogRecord) -> bool:
    """The loader warns of its own cast, even where no module has to stay in float32."""
    return "kept in float32: []" not in record.getMessage()


def _family(file: TensorFile) -> str:
    def has(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in file.shapes)

    kind = file.kind
    if kind in _GO_ON:
        raise SnugpackError(
            f"{file.named} is {kind}. Set model.name to the checkpoint that it was trained on, "
            f"and go on from it with {_GO_ON[kind]}={file.path}."
        )
    if kind != A_CHECKPOINT:
        raise SnugpackError(f"{file.named} is {kind}. {_WANTED}")
    if has("edm_"):
        raise SnugpackError(f"{file.named} was trained with EDM, as Playground 2.5 was. That is not available here.")
    channels = (*file.shapes.get(f"{UNET}input_blocks.0.0.weight", ()), 4, 4)[1]
    if channels != 4:
        raise SnugpackError(f"{file.named} takes {channels} channels, for inpainting, depth or editing. {_WANTED}")
    family = next((name for name, (_, encoders) in _FAMILIES.items() if all(map(has, encoders))), None)
    if has("conditioner.embedders.0.model."):
        raise SnugpackError(f"{file.named} is SDXL's refiner, or has its layout. {_WANTED}")
    if family is None or not has(_VAE):
        raise SnugpackError(f"{file.named} has a UNet but no {'autoencoder' if family else 'text encoder'}. {_WANTED}")
    return family


def _configs(file: TensorFile, family: str, settings: Model) -> Path:
    """Return the pipeline that is named, or one beside the file, or the one that diffusers takes for the family."""
    title = _FAMILIES[family][0]
    pipelines = single_file_tools().DIFFUSERS_DEFAULT_PIPELINE_PATHS
    usual = [pipelines[name]["pretrained_model_name_or_path"] for name in (family, file.detected())]
    if settings.pipeline:
        folder = _fetch(settings.pipeline, settings)
        if folder is None:
            raise SnugpackError(
                f"model.pipeline={settings.pipeline} is no folder with a {_INDEX}, nor one that the hub can give."
            )
        if not _fits(file, family, folder):
            raise SnugpackError(
                f"model.pipeline={settings.pipeline} has another layout than {file.named}, which is {title}. "
                f"Name a pipeline such as {usual[0]}."
            )
        return folder
    beside = [str(folder) for folder in (file.path.with_suffix(""), file.path.parent) if folder.is_dir()]
    for name in dict.fromkeys([*beside, *usual]):
        folder = _fetch(name, settings)
        if folder and _fits(file, family, folder):
            return folder
    raise SnugpackError(
        f"{file.named} is {title}, and holds weights only. Its configurations and tokenizer are not beside it, and "
        f"those of {usual[0]} cannot be had from the hub or its cache, or do not fit. Set model.pipeline to the folder "
        "or hub name of a diffusers pipeline with the same layout. Only its .json and .txt files are needed."
    )


def _fetch(name: str, settings: Model) -> Path | None:
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, cache_dir=settings.cache_dir, allow_patterns=["*.json", "*.txt"]))
        except Exception:  # the hub's client, and the HTTP library below it, have many ways to say so
            return None
    return folder if all((folder / each).is_file() for each in (_INDEX, "unet/config.json")) else None


def _fits(file: TensorFile, family: str, folder: Path) -> bool:
    """This takes only a quick look. Loading compares every tensor."""
    unet = read_json(folder / "unet" / "config.json")
    keys = file.shapes.get(f"{UNET}middle_block.1.transformer_blocks.0.attn2.to_k.weight", ())
    projection = file.shapes.get(f"{UNET}middle_block.1.proj_in.weight", ())
    return (
        keys == (unet.get("block_out_channels", [0])[-1], unet.get("cross_attention_dim"))
        and (len(projection) == 2) == bool(unet.get("use_linear_projection"))
        and (family == "xl_base") == (unet.get("addition_embed_type") == "text_time")
    )

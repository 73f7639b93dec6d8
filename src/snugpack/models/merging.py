"""Add an adapter to its base model's weights, a layer at a time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from snugpack.errors import SnugpackError
from snugpack.models.base_folder import copy_files, other_files, restore_tokenizer, write_config
from snugpack.models.base_weights import BaseWeights, Piece
from snugpack.models.chat import processor_template_follows
from snugpack.models.config import has_tokenizer, load_config, load_tokenizer
from snugpack.models.hollow import HollowModel
from snugpack.models.saving import as_saved, stop_at, write_generation_config
from snugpack.models.shards import write_model
from snugpack.models.source import base_file, base_name
from snugpack.models.survival import ENOUGH, Survival
from snugpack.notices import logger, say_once
from snugpack.private.models import optional_tensor_patterns
from snugpack.settings.model import Model


def save_merged(settings: Model, adapter: Path, folder: Path, ends: Sequence[int] = ()) -> dict[str, Any]:
    """Write the base's folder with the adapter in its weights, stopping at ``ends`` too, and describe it.

    The sums are made in float32 on the CPU, whatever precision the adapter was trained against, and rounded once.
    They are made twice: first to learn which dtype keeps the update, and then to be written.
    """
    settings = replace(settings, name=str(adapter), init="pretrained", quantize=None)
    check_mergeable(settings)
    hollow = HollowModel(settings)
    _check_whole(hollow, settings)
    dtype = _own_dtype(settings, hollow.base)
    survival = Survival(dtype)
    changed, stays_tied = _compare(hollow, survival, settings)
    dtype, kept = _keeping(dtype, survival.share(), settings)
    folder.mkdir()
    pieces = hollow.base.pieces(changed, hollow.merged)
    write_model(folder, pieces, partial(_cast, dtype, hollow.base), dtype.itemsize)
    _describe(hollow.model, settings, folder, dtype, stays_tied)
    _save_generation(hollow.model, settings, folder, ends)
    copy_files(other_files(settings), folder)
    if has_tokenizer(settings):
        load_tokenizer(settings).save_pretrained(folder)
        processor_template_follows(adapter, folder)
        restore_tokenizer(settings, folder)
    return {"base": base_name(settings), "dtype": _spelt(dtype), "update_kept": kept}


def check_mergeable(settings: Model) -> None:
    if getattr(load_config(settings), "quantization_config", None):
        raise SnugpackError(
            f"{base_name(settings)} is stored quantised, so nothing can be merged into it. Put the name of the "
            "original model in the adapter's adapter_config.json, as base_model_name_or_path, and run snugpack merge."
        )


def _check_whole(hollow: HollowModel, settings: Model) -> None:
    optional = optional_tensor_patterns(hollow.model)
    lacking = [name for name in hollow.lacking() if not any(re.search(pattern, name) for pattern in optional)]
    if lacking:
        raise SnugpackError(
            f"Neither {settings.name} nor its base, {base_name(settings)}, holds {lacking[0]}, so the adapter was "
            "trained beside random values that are lost."
        )


def _own_dtype(settings: Model, base: BaseWeights) -> torch.dtype:
    """Return the dtype that transformers loads the base in, or that ``model.config.dtype`` asks for."""
    named = load_config(settings).dtype
    dtype = getattr(torch, named, None) if isinstance(named, str) else named or base.dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise SnugpackError(f"model.config.dtype={named} must be float32, bfloat16 or float16.")
    return dtype


def _compare(hollow: HollowModel, survival: Survival, settings: Model) -> tuple[list[str], bool]:
    """Return the tensors that have to be written anew, and whether tied ones still agree."""
    touched, tied, resized = hollow.touched(), hollow.tied(), hollow.base.resized()
    twins = [names for names in tied if not set(names).isdisjoint(touched)]
    changed, digests = [], {}
    for name in dict.fromkeys([*touched, *(name for names in twins for name in names), *sorted(resized)]):
        differs, digests[name] = _examine(hollow, name, survival, settings)
        if differs or name in resized:
            changed.append(name)
    if all(len({digests[name] for name in names}) == 1 for names in twins):
        implied = {name for names in tied for name in names if any(one in hollow.base for one in names)}
        return [name for name in changed if name in hollow.base or name not in implied], True
    unstored = [name for names in tied for name in names if name not in hollow.base]
    return list(dict.fromkeys(changed + unstored)), False


def _examine(hollow: HollowModel, name: str, survival: Survival, settings: Model) -> tuple[bool, str]:
    """Return whether merging changes a tensor, and a hash of the result."""
    after = hollow.merged(name)
    if after.numel() and not all(bound.isfinite() for bound in torch.aminmax(after)):
        raise SnugpackError(f"{settings.name} cannot be merged: it makes {name} NaN or infinite.")
    digest = xxhash.xxh3_128_hexdigest(after.contiguous().numpy().data)
    before = hollow.stored(name)
    if before is None:
        return True, digest
    if after.is_floating_point():
        survival.add(before, after)
    return not torch.equal(before, after), digest


def _keeping(dtype: torch.dtype, share: float, settings: Model) -> tuple[torch.dtype, float]:
    """Return the dtype to write, and the share of the update that it keeps.

    float16 is never chosen for a model in bfloat16: transformers would then compute in it, and some models overflow.
    """
    if share >= ENOUGH:
        return dtype, share
    lost = f"{_spelt(dtype)} keeps only {share:.0%} of what was trained"
    if "dtype" in settings.config:
        say_once(f"As asked, the model is merged in {_spelt(dtype)}, although {lost}.")
        return dtype, share
    logger.info(f"The merged model is in float32, since {lost}. Load it in float32 too.")
    return torch.float32, 1.0


def _cast(dtype: torch.dtype, base: BaseWeights, piece: Piece, name: str, tensor: Tensor) -> Tensor:
    """What the base keeps in a wider dtype than the rest stays in that."""
    if not piece.loaded or not tensor.is_floating_point():
        return tensor
    stored = base.dtype_of(name)
    cast = tensor.to(dtype if stored.itemsize <= base.dtype.itemsize else torch.promote_types(stored, dtype))
    if cast.dtype == torch.float16 and cast.numel() and not all(bound.isfinite() for bound in torch.aminmax(cast)):
        raise SnugpackError(f"{name} is too large for float16. Set model.config.dtype=float32.")
    return cast


def _describe(model: Any, settings: Model, folder: Path, dtype: torch.dtype, stays_tied: bool) -> None:
    config = model.config
    config.architectures = [type(model).__name__]
    for one in config, *filter(None, (getattr(config, name) for name in config.sub_configs)):
        one.dtype = dtype
    for one in config, config.get_text_config():
        if not stays_tied and getattr(one, "tie_word_embeddings", False):
            one.tie_word_embeddings = False
    with as_saved(model):
        write_config(config, settings, folder)


def _save_generation(model: Any, settings: Model, folder: Path, ends: Sequence[int]) -> None:
    """An adapter's own settings were read as it was loaded."""
    if not model.can_generate():
        return
    base = base_file(settings, GENERATION_CONFIG_NAME)
    if base and not Path(str(settings.name), GENERATION_CONFIG_NAME).exists():
        model.generation_config = GenerationConfig.from_pretrained(base.parent)
    stop_at(model, ends)
    write_generation_config(model, folder)


def _spelt(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

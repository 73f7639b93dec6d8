"""Go on from a checkpoint with the model that it was written from."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.models.adapter_files import adapted_shapes
from snugpack.models.adapters import is_text_only_adapter
from snugpack.models.multimodal import in_towers, text_only_class, towers
from snugpack.models.source import weight_files


def began_text_only(config: Any, args: TrainingArguments | None) -> bool:
    """Whether the run resumes from a checkpoint of a multimodal model's text-only class."""
    folder = _checkpoint(args)
    if folder is None or text_only_class(config) is None:
        return False
    if (folder / "config.json").exists():
        return read_json(folder / "config.json")["model_type"] != config.model_type
    return is_text_only_adapter(folder, config)


def began_with_towers(model: Any, args: TrainingArguments) -> bool:
    """Whether the run resumes with an optimiser that lists the towers. They get no gradient, but must be there."""
    folder = _checkpoint(args)
    if folder is None or not (names := towers(model)):
        return False
    adapted = adapted_shapes(folder)
    if adapted:
        return any(in_towers(name, names) for name in adapted)
    if not (folder / "optimizer.pt").exists():
        return False
    groups = torch.load(folder / "optimizer.pt", "cpu", weights_only=True, mmap=True).get("param_groups", ())
    return sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


def load_converted(model: Any, folder: Path) -> bool:
    """Load a checkpoint as ``from_pretrained`` does. False if there is nothing to convert.

    Weights are saved under the names that their publisher used, which for LLaVA or fused experts are not the model's.
    The stock trainer loads by the model's names, and goes on with the weights that it had wherever they differ.
    """
    if not isinstance(model, PreTrainedModel) or weight_files(folder).keys() <= model.state_dict().keys():
        return False
    saved, report = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    odd = sorted({*report["missing_keys"], *saved.state_dict().keys() ^ model.state_dict().keys()})
    if odd:
        raise SnugpackError(
            f"{folder} does not fit this run's model, at {odd[0]}. Resume with the first run's settings."
        )
    model.load_state_dict(saved.state_dict())
    return True


def _checkpoint(args: TrainingArguments | None) -> Path | None:
    folder = args and args.resume_from_checkpoint
    return Path(folder) if isinstance(folder, str) else None

"""The processor of a model that takes pictures."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from transformers import AutoProcessor, ProcessorMixin
from transformers.utils import is_torchvision_available

from snugpack.attach.pictures.vision import picture_token
from snugpack.data.pictures.processor import PictureProcessor
from snugpack.errors import SnugpackError
from snugpack.models.multimodal import is_multimodal
from snugpack.models.source import base_file, base_name, explained, hub_options
from snugpack.settings.model import Model

_SETTINGS = ("processor_config.json", "preprocessor_config.json")


def picture_processor(settings: Model, config: Any) -> PictureProcessor | None:
    """``None`` if the model takes no pictures. Only a few small files are read until there is a picture."""
    if not is_multimodal(config):
        return None
    files = [path.read_text(encoding="utf-8") for name in _SETTINGS if (path := base_file(settings, name))]
    load = partial(_load_processor, settings, has_files=bool(files))
    return PictureProcessor(load, picture_token(config), files)


def _load_processor(settings: Model, *, has_files: bool) -> Any:
    if not has_files:
        raise SnugpackError(f"{base_name(settings)} has no processor: no {' or '.join(_SETTINGS)}.")
    options = hub_options(settings)
    with ExitStack() as stack, explained(settings):
        if not is_torchvision_available():  # every video processor needs it, and pictures never reach one
            options["video_processor"] = "none"
            stack.enter_context(patch.object(ProcessorMixin, "check_argument_for_proper_class"))
        try:
            return AutoProcessor.from_pretrained(base_name(settings), **options)
        except (ImportError, ValueError) as error:
            if "torchvision" in str(error).lower() and not is_torchvision_available():
                raise SnugpackError("the model's processor needs torchvision. Install it.") from None
            raise SnugpackError(f"the model's processor cannot be loaded: {' '.join(str(error).split())}") from None

"""The processor of a model that takes pictures."""

import json
from functools import partial
from typing import Any

import transformers
from transformers import AutoProcessor
from transformers.utils import is_torchvision_available

from snugpack.errors import SnugpackError
from snugpack.models.multimodal import is_multimodal
from snugpack.models.source import base_file, base_name, explained, hub_options
from snugpack.settings.model import Model
from snugpack.vision.processor import PictureProcessor
from snugpack.vision.tower import picture_token

_SETTINGS = ("processor_config.json", "preprocessor_config.json")


def picture_processor(settings: Model, config: Any) -> PictureProcessor | None:
    """``None`` if the model takes no pictures. Only a few small files are read until there is a picture."""
    if not is_multimodal(config):
        return None
    files = [path.read_text(encoding="utf-8") for name in _SETTINGS if (path := base_file(settings, name))]
    load = partial(_load_processor, settings, config, files)
    return PictureProcessor(load, picture_token(config), files)


def _load_processor(settings: Model, config: Any, files: list[str]) -> Any:
    if not files:
        raise SnugpackError(f"{base_name(settings)} has no processor: no {' or '.join(_SETTINGS)}.")
    kind, options = AutoProcessor, hub_options(settings)
    with explained(settings):
        try:
            # Every video processor needs torchvision, and pictures never reach one.
            stock = None if is_torchvision_available() else _processor_class(config, files)
            if stock is not None and "video_processor" in stock.get_attributes():
                kind, options = _without_video(stock), options | {"video_processor": "none"}
            return kind.from_pretrained(base_name(settings), **options)
        except (ImportError, ValueError) as error:
            if "torchvision" in str(error).lower() and not is_torchvision_available():
                raise SnugpackError("the model's processor needs torchvision. Install it.") from None
            raise SnugpackError(f"the model's processor cannot be loaded: {' '.join(str(error).split())}") from None


def _processor_class(config: Any, files: list[str]) -> Any:
    """Return the class that the files name, or else the model's usual one. ``None`` if transformers has neither."""
    for text in files:
        name = json.loads(text).get("processor_class")
        if name:
            return getattr(transformers, name, None)
    return transformers.PROCESSOR_MAPPING.get(type(config), None)


def _without_video(stock: Any) -> Any:
    """Return a subclass that takes a placeholder for its video processor."""

    class Processor(stock):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)

    Processor.__name__ = stock.__name__  # messages and saved files name the class
    return Processor

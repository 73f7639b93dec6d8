"""How a run's passes carry pictures, found out once for each model."""

from torch import nn

from snugpack.attach.findings import found
from snugpack.attach.layout import Layout, SingleLayout
from snugpack.attach.model import is_sharded, stock_model
from snugpack.attach.pictures.passes import Load, PicturePasses
from snugpack.attach.pictures.probe import probe_pictures
from snugpack.attach.pictures.vision import Vision
from snugpack.errors import SnugpackError
from snugpack.plan.sample import TokenPath


def choose_picture_passes(model: nn.Module, layout: Layout, specimen: TokenPath, load: Load) -> PicturePasses:
    """``layout`` is the model's for text, as the run has set it. ``specimen`` is a path with a picture."""
    known, key = found(model, _layouts), (layout.mode, layout.every_token, *sorted(specimen.columns))
    if key not in known:
        known[key] = probe_pictures(model, layout, specimen, load)
    layout, sharded = known[key], is_sharded(model)
    if not isinstance(layout, SingleLayout):
        return PicturePasses(layout, Vision(model), load, specimen if sharded else None)
    if sharded:
        raise SnugpackError(
            f"{type(stock_model(model)).__name__} cannot train on pictures under FSDP or DeepSpeed: {layout.obstacle}."
        )
    return PicturePasses(layout, None, load)


def _layouts(model: nn.Module) -> dict[object, Layout]:
    return {}

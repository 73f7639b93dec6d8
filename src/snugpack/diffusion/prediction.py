"""What a model predicts, and so what it has to be trained on."""

from inspect import signature
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from snugpack.errors import SnugpackError

_TRIAL_SIGNAL = 0.15  # of the input's variance. Here the two targets are far apart, and either is easy to predict.
_TRIAL_FIT = 0.5  # the squared error, over the target's own square, below which a model predicts that target


def check_scheduler(model: str, kind: str, config: dict[str, Any]) -> None:
    """Training adds noise by a schedule of betas. A scheduler without one belongs to a model with another loss."""
    target = None
    if "Flow" in kind or config.get("use_flow_sigmas") or config.get("prediction_type") == "flow_prediction":
        target = "flow matching"
    elif "EDM" in kind or config.get("timestep_type") == "continuous":
        target = "EDM's preconditioned target"
    elif not {"beta_schedule", "kwargs"} & signature(getattr(diffusers, kind, object).__init__).parameters.keys():
        target = "another target"  # a class whose own dependency is not installed takes any kwargs
    if target or not hasattr(diffusers, kind):
        raise SnugpackError(
            f"{model} has the scheduler {kind}, so it was trained with {target or 'a target unknown to diffusers'}. "
            "Only models that predict noise or velocity on a schedule of betas can be trained."
        )
    prediction = config.get("prediction_type", "epsilon")
    if prediction not in ("epsilon", "v_prediction"):
        raise SnugpackError(f"{model} predicts {prediction!r}. Only epsilon and v_prediction can be trained.")


def smooth_picture(side: int) -> Tensor:
    """Return [1, 3, side, side], from -1 to 1."""
    ramp = Image.linear_gradient("L")
    picture = Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((side, side))
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1


@torch.no_grad()
def try_prediction(predict: Any, clean: Tensor, signal: Tensor) -> str | None:
    """Which target ``predict(noisy, timestep)`` is near, if any. ``signal`` is the schedule's cumulative alphas."""
    timestep = (signal - _TRIAL_SIGNAL).abs().argmin()
    kept, lost = signal[timestep].sqrt(), (1 - signal[timestep]).sqrt()
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    guess = predict(kept * clean + lost * noise, timestep).float().cpu()
    targets = {"epsilon": noise, "v_prediction": kept * noise - lost * clean}
    errors = {name: float((guess - target).square().sum() / target.square().sum()) for name, target in targets.items()}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < min(_TRIAL_FIT, max(errors.values()) / 2) else None

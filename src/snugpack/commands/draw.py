"""``snugpack generate`` for image models: pictures from a run, or from a model as it is."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors.torch import load_file
from transformers import set_seed

from snugpack.diffusion.denoiser import load_denoiser
from snugpack.diffusion.opening import open_model, with_tried_prediction
from snugpack.diffusion.painter import Painter
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.errors import SnugpackError
from snugpack.files import replacing
from snugpack.models.precision import inference_dtype
from snugpack.notices import logger
from snugpack.recipe import read_recipe
from snugpack.run.finding import trained_weights
from snugpack.run.folder import RECIPE
from snugpack.run.trained import image_run
from snugpack.settings.diffusion import MOST_TOKENS, parse_size
from snugpack.settings.model import Lora
from snugpack.settings.recipe import Recipe
from snugpack.trainer.arguments import wants_cpu
from snugpack.vision.pixels import Size

_MOST_PIXELS = 4096 * 4096
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def draw(recipe: Recipe, *, named: bool, run_named: bool) -> dict[str, Any]:
    """``named`` and ``run_named`` say whether the command line has ``model.name`` and ``training.output_dir``."""
    weights, wanted = _weights(recipe, named, run_named), recipe.generate
    run = weights and image_run(weights)
    recipe = _as_trained(recipe, weights, run) if weights and run else _untrained(recipe)
    source, settings, prompts = open_model(recipe)
    _check_prompts(recipe, prompts)
    size, out = _size(wanted.size, source), Path(wanted.out or (run or Path()) / "pictures")
    if wanted.count > 1 and out.suffix.lower() in _SUFFIXES:
        raise SnugpackError(f"generate.out={out} is one file. For generate.count={wanted.count}, name a folder.")
    logger.info(f"Drawing with {weights or recipe.model.name}.")

    device = PartialState(cpu=wants_cpu(recipe)).device
    seed = recipe.training.get("seed", 42)
    set_seed(seed)  # weights that began at random begin so again
    vae = source.vae()
    model = load_denoiser(source, settings, prompts, inference_dtype(device))
    if weights and weights != run and not recipe.model.uses_lora and not settings.token:
        model.load_state_dict(load_file(weights / "model.safetensors"))  # a whole UNet's checkpoint
    source = with_tried_prediction(source, settings, prompts, model, vae, device)
    painter = Painter(source=source, vae=vae, prompts=prompts, settings=settings.pictures)

    first, files = seed if wanted.seed is None else wanted.seed, []
    for seed in range(first, first + wanted.count):
        try:
            picture = painter.paint(model.to(device).eval(), recipe.prompt or "", size, seed, wanted.negative_prompt)
        except torch.OutOfMemoryError:
            raise SnugpackError("There is too little memory for {}x{}. Lower generate.size.".format(*size)) from None
        file = _file(out, seed)
        with replacing(file) as draft:
            picture.save(draft)
        files.append(str(file))
    return {"prompt": recipe.prompt, "size": "{}x{}".format(*size), "seed": first, "pictures": files}


def _weights(recipe: Recipe, named: bool, run_named: bool) -> Path | None:
    """Return the folder of the finished run or the checkpoint to draw from, if any."""
    path = Path(recipe.model.name or "").expanduser()
    run = image_run(path) if recipe.model.name else None
    if run:
        if path != run:
            return path
        if not run_named:
            return trained_weights(replace(recipe, training={"output_dir": str(run)}))
    if named and not run_named:
        return None
    found = trained_weights(replace(recipe, task="diffusion"))
    if found is None and run_named:
        raise SnugpackError(f"training.output_dir={recipe.training['output_dir']} holds no run to draw from.")
    return found


def _as_trained(given: Recipe, weights: Path, run: Path) -> Recipe:
    """Return the run's own recipe, going on from what it has made.

    The command may name its base again, or change a key.
    """
    stored = read_recipe([str(run / RECIPE)])
    model, settings = stored.model, replace(stored.diffusion, **given.diffusion.given())
    if given.model.name and Path(given.model.name).expanduser() not in (weights, run):
        model = replace(model, name=given.model.name)
    model = replace(model, pipeline=given.model.pipeline or model.pipeline)
    if model.uses_lora:
        model = replace(model, lora=Lora(weights=str(weights)))
    elif not settings.token and weights == run:
        model = replace(model, name=str(run), init="pretrained", pipeline=None, config={})
    if settings.token:
        settings = replace(settings, embedding=str(weights))
    training = stored.training | given.training
    return replace(given, task="diffusion", model=model, diffusion=settings, training=training)


def _untrained(recipe: Recipe) -> Recipe:
    """A LoRA or a word that has no file yet would change nothing."""
    if not recipe.model.name:
        raise SnugpackError("Set model.name to the folder of a run, or to a model.")
    settings = recipe.diffusion if recipe.diffusion.embedding else replace(recipe.diffusion, token=None, vectors=1)
    model = replace(recipe.model, lora=Lora(weights=recipe.model.lora.weights))
    return replace(recipe, task="diffusion", model=model, diffusion=settings)


def _check_prompts(recipe: Recipe, prompts: Prompts | None) -> None:
    texts = recipe.prompt, recipe.generate.negative_prompt
    if recipe.generate.image:
        raise SnugpackError("generate.image is for models that answer about a picture. Remove it.")
    if prompts is None and any(texts):
        raise SnugpackError(f"{recipe.model.name} is a pixel model, and reads no text. Remove the prompt.")
    if prompts and recipe.prompt is None:
        raise SnugpackError('Say what to draw, as in prompt="a cat, asleep".')
    length = max(prompts.length(text or "") for text in texts) if prompts else 0
    if length > MOST_TOKENS:
        raise SnugpackError(f"The prompt has {length:,} tokens, over the limit of {MOST_TOKENS:,}. Shorten it.")


def _size(given: str | None, source: Pretrained) -> Size:
    size = parse_size(given) if given else source.trained_at
    if size is None:
        raise SnugpackError("The model does not say which size it was trained at. Set generate.size, as in 512x512.")
    if any(side % source.snap or side < source.least_side for side in size) or size[0] * size[1] > _MOST_PIXELS:
        raise SnugpackError(
            f"generate.size={size[0]}x{size[1]}: each side must be a multiple of {source.snap} and at least "
            f"{source.least_side}, and the area at most that of 4096x4096."
        )
    return size


def _file(out: Path, seed: int) -> Path:
    """In a folder, an earlier picture is never replaced."""
    if out.suffix.lower() in _SUFFIXES:
        return out
    files = (out / f"seed-{seed}{f'-{number}' * (number > 1)}.png" for number in count(1))
    return next(file for file in files if not file.exists())

"""``task=diffusion``: a new word, a LoRA or a whole UNet, from a folder of images."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.diffusion.denoiser import load_denoiser
from snugpack.diffusion.examples import Examples, image_folders, read_examples
from snugpack.diffusion.export import save_additions, save_pipeline
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.objective import DiffusionObjective
from snugpack.diffusion.pictures import Painter
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.diffusion.snapshots import ImageTrainer, Snapshots
from snugpack.errors import SnugpackError
from snugpack.files import cache_folder
from snugpack.models import compute_dtype
from snugpack.notices import say_once
from snugpack.report.images import survey
from snugpack.report.progress import progress_bar
from snugpack.settings.recipe import Recipe
from snugpack.tasks.folder import whole_files
from snugpack.tasks.job import Job, Preview
from snugpack.trainer import Trainer
from snugpack.trainer.order import order_seed, step_size

_MOST_UNSCALED = 2048 * 2048


def defaults(recipe: Recipe) -> dict[str, Any]:
    rate = 1e-4 if recipe.model.lora.rank else 5e-3 if recipe.diffusion.token else 2e-5
    return {"learning_rate": rate, "num_train_epochs": 10}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    """With no model named, this shows buckets for a model that needs multiples of 8."""
    source = Pretrained.open(recipe.model) if recipe.model.name else None
    _, train, held = _read(recipe, args, source)
    if too_large := _too_large(recipe, train, held):
        say_once(too_large)
    found = survey(
        [example.photo for example in train],
        batch_size=step_size(args),
        budget=recipe.packing.budget,
        seed=order_seed(args),
        leftovers=recipe.diffusion.leftovers,
        one_at_a_time=recipe.packing.mode == "off",
        held_out=len(held),
    )
    return Preview(summary=found.summary(), screen=found.screen(), page=found.page)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    if recipe.model.name is None:
        raise SnugpackError("Set model.name to a diffusers pipeline, such as google/ddpm-cifar10-32.")
    source, settings = Pretrained.open(recipe.model), recipe.diffusion
    _refuse_for_training(recipe, args)
    prompts, train, held = _read(recipe, args, source)
    if too_large := _too_large(recipe, train, held):
        raise SnugpackError(too_large)

    vae = source.vae()
    latents = Latents(cache_folder() / "latents", vae, source.unet_config["in_channels"])
    if photos := latents.missing(example.photo for example in (*train, *held)):
        # Each process starts at its own place, and skips what the others have done by the time it gets there.
        start = len(photos) * args.process_index // args.world_size
        with progress_bar() as bar:
            latents.fill(bar.track(photos[start:] + photos[:start], description="Encoding"), args.device)

    model = load_denoiser(source, settings, prompts, compute_dtype(args))
    objective = DiffusionObjective(
        train,
        latents,
        source.scheduler(),
        step_size=step_size(args),
        seed=args.seed,
        cpu_budget=source.cpu_budget,
        leftovers=settings.leftovers,
        one_at_a_time=recipe.packing.mode == "off",
    )

    def finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
        with whole_files(folder) as staging:
            if args.process_index == 0:
                save_additions(model, settings.token, staging)
                if recipe.model.lora.merge:
                    save_pipeline(model, source, vae, staging / "merged")
                elif not recipe.model.lora.rank and not settings.token:
                    save_pipeline(model, source, vae, staging)
        return {}

    painter = Painter(source=source, vae=vae, prompts=prompts, settings=settings.pictures)
    return Job(
        model=model,
        objective=objective,
        train=train,
        eval=held or None,
        facts={
            "content": sha256(json.dumps([[row.photo.digest, row.photo.caption] for row in train]).encode()).hexdigest()
        },
        callbacks=[Snapshots(model, painter, train, settings.token)],
        trainer=ImageTrainer,
        finish=finish,
    )


def _read(
    recipe: Recipe, args: TrainingArguments, source: Pretrained | None
) -> tuple[Prompts | None, Examples, Examples]:
    settings, for_text = recipe.diffusion, _for_text(recipe)
    if for_text:
        raise SnugpackError(f"{for_text[0]} is for text, and has no meaning for task=diffusion. Remove it.")
    prompts = None
    if source and source.encoder_names:
        prompts = Prompts(source.tokenizers(), settings.token, settings.vectors)
    elif source and (settings.token or recipe.model.lora.rank):
        raise SnugpackError(
            f"{recipe.model.name} is a pixel model, which trains all its weights. "
            "diffusion.token and model.lora are for Stable Diffusion."
        )
    return prompts, *read_examples(recipe, source, prompts, order_seed(args))


def _for_text(recipe: Recipe) -> list[str]:
    used = {
        "packing.order=grouped": recipe.packing.order == "grouped",
        "packing.weighting=token": recipe.packing.weighting == "token",
        "data.bad_rows=skip": recipe.data.bad_rows == "skip",
        "data.streaming": recipe.data.streaming,
        "data.split_by": recipe.data.split_by is not None,
        "data.weights": bool(recipe.data.weights),
        "data.train.NAME": isinstance(recipe.data.train, dict),
        "data.eval.NAME": isinstance(recipe.data.eval, dict),
        "data.max_length": recipe.data.max_length is not None,
        "data.too_long=split": recipe.data.too_long == "split",
    }
    return [key for key in used if used[key]]


def _refuse_for_training(recipe: Recipe, args: TrainingArguments) -> None:
    if args.fsdp or args.deepspeed:
        raise SnugpackError("task=diffusion runs in one process or under DDP. Remove training.fsdp and deepspeed.")
    if recipe.model.lora.merge and recipe.diffusion.token:
        raise SnugpackError("model.lora.merge cannot merge diffusion.token. Load the two files into the base model.")
    for folder in [*image_folders(recipe.data, "train"), *image_folders(recipe.data, "eval")]:
        if Path(args.output_dir).resolve().is_relative_to(folder.resolve()):
            raise SnugpackError(
                f"{args.output_dir} lies inside {folder}, where its pictures would be read as images to train on. "
                "Set training.output_dir to a folder outside."
            )


def _too_large(recipe: Recipe, train: Examples, held: Examples) -> str | None:
    """Photographs straight from a camera would otherwise be trained on at full size."""
    large = [example for example in (*train, *held) if example.pixels > _MOST_UNSCALED]
    if recipe.data.max_pixels is not None or not large:
        return None
    largest = max(large, key=lambda example: example.pixels).photo
    width, height = largest.frame.source
    return (
        f"{len(large):,} image(s) are too large to train on as they are, such as {largest.path} at {width}x{height}. "
        "Set data.max_pixels to scale them down: 262144 is the area of 512x512, and 1048576 that of 1024x1024."
    )

"""``task=diffusion``: a new word, a LoRA or a whole UNet, from a folder of images."""

import json
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.diffusion.denoiser import load_denoiser
from snugpack.diffusion.examples import Examples
from snugpack.diffusion.export import save_additions, save_pipeline
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.objective import DiffusionObjective
from snugpack.diffusion.opening import open_model, with_tried_prediction
from snugpack.diffusion.pictures import Painter
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.reading import image_folders, read_examples, regularisation_folders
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
from snugpack.trainer.checkpoint import read_note
from snugpack.trainer.order import order_seed, step_size

_MOST_UNSCALED = 2048 * 2048
_WITH_STRAYS = "all files "  # starts the data's hash in a run that trains on masks and thumbnails too


def defaults(recipe: Recipe) -> dict[str, Any]:
    rate = 1e-4 if recipe.model.uses_lora else 5e-3 if recipe.diffusion.token else 2e-5
    return {"learning_rate": rate, "num_train_epochs": 10}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    """With no model named, this shows buckets for a model that needs multiples of 8."""
    _refuse_text_keys(recipe)
    source, _, prompts = open_model(recipe) if recipe.model.name else (None, None, None)
    train, held = read_examples(recipe, source, prompts, order_seed(args))
    if too_large := _too_large(recipe, source, train, held):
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
    found = replace(
        found, regularisation=sum(row.prior for row in train), trained_at=source.trained_at if source else None
    )
    return Preview(summary=found.summary(), screen=found.screen(), page=found.page)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    if recipe.model.name is None:
        raise SnugpackError(
            "Set model.name to a .safetensors checkpoint, or a diffusers pipeline such as google/ddpm-cifar10-32."
        )
    _refuse_text_keys(recipe)
    source, settings, prompts = open_model(recipe)
    _refuse_for_training(recipe, args)
    keep_strays = _began_with_strays(args)
    train, held = read_examples(recipe, source, prompts, order_seed(args), keep_strays=keep_strays)
    if too_large := _too_large(recipe, source, train, held):
        raise SnugpackError(too_large)

    vae = source.vae()
    latents = Latents(cache_folder() / "latents", vae, source.unet_config["in_channels"])
    if photos := latents.missing({row.photo.digest: row.photo for row in (*train, *held)}.values()):
        # Each process starts at its own place, and skips what the others have done by the time it gets there.
        start = len(photos) * args.process_index // args.world_size
        with progress_bar() as bar:
            latents.fill(bar.track(photos[start:] + photos[:start], description="Encoding"), args.device)

    model = load_denoiser(source, settings, prompts, compute_dtype(args))
    if settings.text_encoder_lr is not None and not any(weight.requires_grad for weight in model.encoders.parameters()):
        raise SnugpackError("diffusion.text_encoder_lr is set, but no weight of a text encoder trains. Remove it.")
    source = with_tried_prediction(source, settings, prompts, model, vae, args.device)
    objective = DiffusionObjective(
        train,
        latents,
        source.scheduler(),
        step_size=step_size(args),
        seed=args.seed,
        cpu_budget=source.cpu_budget,
        leftovers=settings.leftovers,
        one_at_a_time=recipe.packing.mode == "off",
        settings=settings,
        prompts=prompts,
    )

    def finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
        with whole_files(folder) as staging:
            if args.process_index == 0:
                save_additions(model, settings.token, staging)
                if recipe.model.lora.merge:
                    save_pipeline(model, source, vae, staging / "merged")
                elif not recipe.model.uses_lora and not settings.token:
                    save_pipeline(model, source, vae, staging)
        return {}

    painter = Painter(source=source, vae=vae, prompts=prompts, settings=settings.pictures)
    rows = [[row.photo.digest, row.photo.caption, *[True] * row.prior] for row in train]
    return Job(
        model=model,
        objective=objective,
        train=train,
        eval=held or None,
        facts={"content": _WITH_STRAYS * keep_strays + sha256(json.dumps(rows).encode()).hexdigest()},
        callbacks=[Snapshots(model, painter, train, settings.token)],
        trainer=partial(ImageTrainer, text_encoder_lr=settings.text_encoder_lr),
        finish=finish,
    )


def _began_with_strays(args: TrainingArguments) -> bool:
    """Version 0.1.0, whose checkpoints do not describe their run, took every image. Such a run goes on as it began."""
    if not args.resume_from_checkpoint:
        return False
    run = read_note(Path(args.resume_from_checkpoint)).get("run")
    return not run or str(run["data"].get("content")).startswith(_WITH_STRAYS)


def _refuse_text_keys(recipe: Recipe) -> None:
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
    if key := next(filter(used.get, used), None):
        hint = " Long captions take diffusion.max_token_length." * key.startswith(("data.max_length", "data.too_long"))
        raise SnugpackError(f"{key} is for text, and has no meaning for task=diffusion. Remove it.{hint}")


def _refuse_for_training(recipe: Recipe, args: TrainingArguments) -> None:
    if args.fsdp or args.deepspeed:
        raise SnugpackError("task=diffusion runs in one process or under DDP. Remove training.fsdp and deepspeed.")
    if recipe.model.lora.merge and recipe.diffusion.token:
        raise SnugpackError("model.lora.merge cannot merge diffusion.token. Load the two files into the base model.")
    data = recipe.data
    train = [] if data.folders == "kohya" else data.paths("train")  # there, pictures/ is not a folder that is read
    for folder in [*image_folders([*train, *data.paths("eval")]), *regularisation_folders(data)]:
        if Path(args.output_dir).resolve().is_relative_to(folder.resolve()):
            raise SnugpackError(
                f"{args.output_dir} lies inside {folder}, where its pictures would be read as images to train on. "
                "Set training.output_dir to a folder outside."
            )


def _too_large(recipe: Recipe, source: Pretrained | None, train: Examples, held: Examples) -> str | None:
    """Photographs straight from a camera would otherwise be trained on at full size."""
    large = {example.photo.path: example for example in (*train, *held) if example.pixels > _MOST_UNSCALED}.values()
    if recipe.data.max_pixels is not None or not large:
        return None
    largest = max(large, key=lambda example: example.pixels).photo
    width, height = largest.frame.source
    advice = " to scale them down: 512x512 suits Stable Diffusion 1.x, and 1024x1024 suits SDXL"
    if source and source.trained_at:
        advice = "={}x{}, the size that the model was trained at, to scale them down".format(*source.trained_at)
    return (
        f"{len(large):,} image(s) are too large to train on as they are, such as {largest.path} at {width}x{height}. "
        f"Set data.max_pixels{advice}."
    )

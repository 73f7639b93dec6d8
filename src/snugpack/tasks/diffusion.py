"""``task=diffusion``: a new word, a LoRA or a whole UNet, from a folder of images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.data.samples import Splits
from snugpack.diffusion.denoiser import Denoiser, load_denoiser
from snugpack.diffusion.examples import Example
from snugpack.diffusion.export import save_additions, save_pipeline
from snugpack.diffusion.latents import Latents
from snugpack.diffusion.loss import Denoising
from snugpack.diffusion.opening import open_model, with_tried_prediction
from snugpack.diffusion.painter import Painter
from snugpack.diffusion.planner import ImagePlanner
from snugpack.diffusion.pretrained import Pretrained
from snugpack.diffusion.prompts import Prompts
from snugpack.diffusion.reading import has_repeats, image_folders, read_examples, regularisation_folders
from snugpack.diffusion.snapshots import ImageTrainer, Snapshots
from snugpack.diffusion.survey import survey
from snugpack.errors import SnugpackError
from snugpack.files import private_cache
from snugpack.models import compute_dtype
from snugpack.notices import say_once
from snugpack.report.page import Preview
from snugpack.report.progress import progress_bar
from snugpack.run.checkpoint import staged
from snugpack.run.folder import MERGED
from snugpack.settings.recipe import Recipe
from snugpack.tasks.base import Task
from snugpack.trainer import Trainer
from snugpack.trainer.order import order_seed, step_size

_MOST_UNSCALED = 2048 * 2048


class DiffusionTask(Task):
    has_telling_loss = False  # it follows the noise that each step draws
    # Once the data has been read. Without a model, a plan shows buckets for one that needs multiples of 8.
    _source: Any = None
    _prompts: Prompts | None = None

    @classmethod
    def defaults(cls, recipe: Recipe) -> dict[str, Any]:
        rate = 1e-4 if recipe.model.uses_lora else 5e-3 if recipe.diffusion.token else 2e-5
        return {"learning_rate": rate, "num_train_epochs": 10}

    def read_data(self) -> Splits:
        if self.recipe.model.name is None:
            raise SnugpackError(
                "Set model.name to a .safetensors checkpoint, or a diffusers pipeline such as google/ddpm-cifar10-32."
            )
        self._open()
        _refuse_for_training(self.recipe, self.args)
        data = read_examples(self.recipe, self._source, self._prompts, order_seed(self.args))
        too_large = _too_large(self.recipe, self._source, data)
        if too_large:
            raise SnugpackError(too_large)
        return data

    def load_model(self) -> Denoiser:
        """The images are encoded first, while the UNet takes no memory."""
        args, settings = self.args, self._settings
        self._vae = self._source.vae()
        self._latents = Latents(private_cache("latents"), self._vae, self._source.unet_config["in_channels"])
        photos = self._latents.missing({row.photo.digest: row.photo for row in _all_images(self.data)}.values())
        if photos:
            # Each process starts at its own place, and skips what the others have done by the time it gets there.
            start = len(photos) * args.process_index // args.world_size
            with progress_bar() as bar:
                self._latents.fill(bar.track(photos[start:] + photos[:start], description="Encoding"), args.device)
        model = load_denoiser(self._source, settings, self._prompts, compute_dtype(args))
        trains_text = any(weight.requires_grad for weight in model.encoders.parameters())
        if settings.text_encoder_lr is not None and not trains_text:
            raise SnugpackError("diffusion.text_encoder_lr is set, but no weight of a text encoder trains. Remove it.")
        self._source = with_tried_prediction(self._source, settings, self._prompts, model, self._vae, args.device)
        return model

    def make_planner(self) -> ImagePlanner:
        _ = self.model  # only its weights show what some UNets predict
        settings, source = self._settings, self._source
        loss = Denoising(
            self._latents, source.scheduler(), seed=self.args.seed, settings=settings, prompts=self._prompts
        )
        return ImagePlanner(
            loss,
            self.recipe.packing,
            self.data.train,
            step_size=step_size(self.args),
            cpu_budget=source.cpu_budget,
            leftovers=settings.leftovers,
        )

    def make_trainer(self, **options: Any) -> Trainer:
        settings = self._settings
        painter = Painter(source=self._source, vae=self._vae, prompts=self._prompts, settings=settings.pictures)
        snapshots = Snapshots(self.model, painter, self.data.train, settings.token)
        return ImageTrainer(text_encoder_lr=settings.text_encoder_lr, callbacks=[snapshots], **options)

    def finish(self, trainer: Trainer, folder: Path) -> dict[str, Any]:
        model, token = self.recipe.model, self._settings.token
        with staged(folder) as staging:
            if self.args.process_index == 0:
                save_additions(self.model, token, staging)
                if model.lora.merge:
                    save_pipeline(self.model, self._source, self._vae, staging / MERGED)
                elif not model.uses_lora and not token:
                    save_pipeline(self.model, self._source, self._vae, staging)
        return {}

    def preview(self) -> Preview:
        recipe, args = self.recipe, self.args
        self._open()
        data = read_examples(recipe, self._source, self._prompts, order_seed(args))
        too_large = _too_large(recipe, self._source, data)
        if too_large:
            say_once(too_large)
        found = survey(
            [example.photo for example in data.train],
            batch_size=step_size(args),
            budget=recipe.packing.budget,
            seed=order_seed(args),
            leftovers=recipe.diffusion.leftovers,
            one_at_a_time=recipe.packing.mode == "off",
            held_out=sum(map(len, data.held.values())),
        )
        trained_at = self._source.trained_at if self._source else None
        found = replace(found, regularisation=sum(row.prior for row in data.train), trained_at=trained_at)
        return Preview(summary=found.summary(), screen=found.screen(), page=found.page)

    def _open(self) -> None:
        _refuse_text_keys(self.recipe)
        if self.recipe.model.name:
            self._source, self._settings, self._prompts = open_model(self.recipe)


def _all_images(data: Splits) -> list[Example]:
    return [example for examples in (data.train, *data.held.values()) for example in examples]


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
    key = next((key for key in used if used[key]), None)
    if key:
        is_length = key.startswith(("data.max_length", "data.too_long"))
        hint = " Long captions take diffusion.max_token_length." if is_length else ""
        raise SnugpackError(f"{key} is for text, and has no meaning for task=diffusion. Remove it.{hint}")


def _refuse_for_training(recipe: Recipe, args: TrainingArguments) -> None:
    if args.fsdp or args.deepspeed:
        raise SnugpackError("task=diffusion runs in one process or under DDP. Remove training.fsdp and deepspeed.")
    if recipe.model.lora.merge and recipe.diffusion.token:
        raise SnugpackError("model.lora.merge cannot merge diffusion.token. Load the two files into the base model.")
    data = recipe.data
    train = [] if has_repeats(data) else data.paths("train")  # there, pictures/ is not a folder that is read
    for folder in [*image_folders([*train, *data.paths("eval")]), *regularisation_folders(data)]:
        if Path(args.output_dir).resolve().is_relative_to(folder.resolve()):
            raise SnugpackError(
                f"{args.output_dir} lies inside {folder}, where its pictures would be read as images to train on. "
                "Set training.output_dir to a folder outside."
            )


def _too_large(recipe: Recipe, source: Pretrained | None, data: Splits) -> str | None:
    """Photographs straight from a camera would otherwise be trained on at full size."""
    large = {example.photo.path: example for example in _all_images(data) if example.pixels > _MOST_UNSCALED}.values()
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

"""What makes a run the same run: its data, its model, and the samples of each step.

Data and models are known by content, so they may move. Tokens are not compared, since a release may correct them.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.data.samples import Splits
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.run.content import model_content
from snugpack.run.defaults import READING, SETTLING
from snugpack.run.folder import as_fields, flat
from snugpack.run.note import Identity, Source
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe

_TRAINING = ("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last", "optim")
_CAPTIONS = ("max_token_length", "shuffle_caption", "keep_tokens", "caption_dropout_rate", "clip_skip")
_DENOISING = ("prediction", "zero_terminal_snr", "min_snr_gamma", "noise_offset", "prior_loss_weight")
_DIFFERENCES = {
    "on another task": ("task",),
    "with other weights": ("model.lora.", "gist.share", "diffusion.token", "diffusion.vectors"),
    "from another model": ("model.",),
    "on other data": ("data.", "gist.toy", "diffusion.background"),
    "on other captions": tuple(f"diffusion.{name}" for name in _CAPTIONS),
    "with another loss": tuple(f"diffusion.{name}" for name in _DENOISING),
    "with another optimiser": ("training.optim", "diffusion.text_encoder_lr"),
    "on other steps": ("packing.order", "diffusion.leftovers", *(f"training.{name}" for name in _TRAINING)),
}
"""The keys that a resumed run must keep, by their first words."""
_WITH_MASKS = "all files "  # starts a stored hash of images that covers masks and thumbnails too
_FREE = {"model.name", "model.cache_dir", "model.trust_remote_code", "model.lora.merge", "model.lora.with_base"}
_FREE |= {"data.train", "data.eval", "data.bad_rows", "data.chat_template", "data.regularisation", "model.pipeline"}


def identity(recipe: Recipe, args: TrainingArguments, step_size: int, data: Splits, model: Any) -> Identity:
    kept: dict[str, Any] = {"per_device_train_batch_size": args.per_device_train_batch_size}
    if args.max_steps < 0:
        kept["num_train_epochs"] = args.num_train_epochs
    return Identity(
        settings=_settings(as_fields(recipe)),
        step_size=step_size,
        model=Source(recipe.model.name, model_content(str(recipe.model.name), recipe.model)),
        data=Source(recipe.gist.tools if recipe.task == "tools" else recipe.data.name(), data.facts.content),
        tokens=data.train.fingerprint(),
        template=recipe.data.chat_template,
        kept=kept,
        base=_base_content(model),
    )


def _base_content(model: Any) -> str | None:
    """Return the hash of the folder that an adapter names as its base."""
    base = getattr(getattr(model, "active_peft_config", None), "base_model_name_or_path", None)
    return model_content(base, Model()) if base and Path(base).is_dir() else None


def check_settings(first: Identity, recipe: Recipe, step_size: int, saved: Path) -> None:
    """Refuse all that can be told before anything is loaded."""
    then, now = _settings(as_fields(Recipe())) | first.settings, _settings(as_fields(recipe))
    if then["data.too_long"] == "error" and (then["data.streaming"] or now["data.too_long"] == "error"):
        for key in "data.too_long", "data.max_length":  # no sample has been cut
            then[key] = now.get(key)
    if "data.blank_answers" not in first.settings:  # it recorded no default, and could settle no doubt
        free = (
            *(f"data.{key}" for key in READING if then.get(f"data.{key}") is None),
            *(f"data.{key}" for key in SETTLING),
        )
        then |= {key: value for key, value in now.items() if key.startswith(free)}
    changed = sorted(key for key in then | now if then.get(key) != now.get(key))
    for how, starts in _DIFFERENCES.items():
        keys = [key for key in changed if key.startswith(starts)]
        if keys:
            key = keys[0]
            raise _refusal(saved, how, f"{key} was {_spelt(then.get(key))}, and is {_spelt(now.get(key))} here")
    if first.step_size != step_size:
        raise _refusal(
            saved,
            "with another step size",
            f"{first.step_size:,} samples, and {step_size:,} here (training.per_device_train_batch_size, "
            "times gradient_accumulation_steps, times processes)",
        )
    name = str(recipe.model.name)
    if name != first.model.name or Path(name).expanduser().exists():  # the hub's cache gains files over time
        before = replace(first.model, content=first.model.content or model_content(str(first.model.name), recipe.model))
        check_source(before, Source(name, model_content(name, recipe.model)), "model.name", saved)


def check_data(first: Identity, now: Identity, saved: Path) -> None:
    is_comparable = not str(first.data.content).startswith(_WITH_MASKS)
    check_source(first.data if is_comparable else Source(first.data.name), now.data, "data.train", saved)
    if first.tokens == now.tokens:
        return
    if first.template != now.template:
        difference = f"data.chat_template was {_spelt(first.template)}, and is {_spelt(now.template)} here"
        raise _refusal(saved, "on other data", difference)
    say_once(f"The data is that of {saved}, but its tokens differ from those that were trained so far.")


def check_source(before: Source, now: Source, key: str, saved: Path) -> None:
    if before.content == now.content and (now.content or before.name == now.name):
        return
    if now.content and not before.content:
        say_once(f"{saved} does not record what {key}={before.name} held, so {now.name} cannot be compared with it.")
        return
    how = "from another model" if key.startswith("model") else "on other data"
    if before.name == now.name:
        raise _refusal(saved, how, f"the content of {key}={now.name} has changed since")
    raise _refusal(saved, how, f"{key} was {before.name}, and {now.name} holds something else")


def _refusal(saved: Path, how: str, difference: str) -> SnugpackError:
    return SnugpackError(
        f"{saved} was trained {how}: {difference}. Resume it as it began, or begin a new run in another "
        f"training.output_dir without training.resume_from_checkpoint."
    )


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    training = {name: getattr(TrainingArguments, name) for name in _TRAINING} | fields.get("training", {})
    training["optim"] = str(getattr(training["optim"], "value", training["optim"])).removesuffix("_fused")
    starts = sum(_DIFFERENCES.values(), ())
    every = flat(fields | {"training": {name: training[name] for name in _TRAINING}})
    return {key: value for key, value in every if key.startswith(starts) and not _is_free(key)}


def _is_free(key: str) -> bool:
    return key in _FREE or key.startswith(("data.train.", "data.eval."))


def _spelt(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)

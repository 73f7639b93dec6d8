"""What makes a run the same run: its data, its model, and the samples of each step.

Data and models are known by content, so they may move. Tokens are not compared, since a release may correct them.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.notices import say_once
from snugpack.settings.recipe import Recipe
from snugpack.tasks.content import files_content, model_content
from snugpack.tasks.folder import as_fields, stored_recipe
from snugpack.tasks.job import Job
from snugpack.trainer.checkpoint import STATE, read_note
from snugpack.trainer.order import step_size

_TRAINING = ("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last", "optim")
_CAPTIONS = ("max_token_length", "shuffle_caption", "keep_tokens", "caption_dropout_rate", "clip_skip")
_DENOISING = ("prediction", "zero_terminal_snr", "min_snr_gamma", "noise_offset", "prior_loss_weight")
_DIFFERENCES = {
    "on another task": ("task",),
    "with other weights": ("model.lora.", "diffusion.token", "diffusion.vectors"),
    "from another model": ("model.",),
    "on other data": ("data.", "gist.toy", "diffusion.background"),
    "on other captions": tuple(f"diffusion.{name}" for name in _CAPTIONS),
    "with another loss": tuple(f"diffusion.{name}" for name in _DENOISING),
    "with another optimiser": ("training.optim", "diffusion.text_encoder_lr"),
    "on other steps": ("packing.order", "diffusion.leftovers", *(f"training.{name}" for name in _TRAINING)),
}
"""The keys that a resumed run must keep, by their first words."""
_FREE = {"model.name", "model.cache_dir", "model.trust_remote_code", "model.lora.merge"}
_FREE |= {"data.train", "data.eval", "data.bad_rows", "data.chat_template", "data.regularisation", "model.pipeline"}


def identity(recipe: Recipe, args: TrainingArguments, job: Job) -> dict[str, Any]:
    """What a checkpoint records of its run."""
    return {
        "settings": _settings(as_fields(recipe)),
        "step_size": step_size(args),
        "model": {"name": recipe.model.name, "content": model_content(str(recipe.model.name), recipe.model)},
        "data": {"name": recipe.data.name(), "content": job.facts.get("content")},
        "tokens": job.train.fingerprint() if hasattr(job.train, "fingerprint") else None,
        "template": recipe.data.chat_template,
        "episodes": job.facts.get("episodes"),  # whether data.too_long=split cuts between calls
        "kept": {
            "per_device_train_batch_size": args.per_device_train_batch_size,
            **({"num_train_epochs": args.num_train_epochs} if args.max_steps < 0 else {}),
        },
    }


def recorded(saved: Path, run: Path) -> dict[str, Any] | None:
    """The identity of a checkpoint or a finished folder. An older one's is pieced together from its run's recipe."""
    if known := read_note(saved).get("run"):
        return known
    if (fields := stored_recipe(run)) is None:
        return None
    training, processes = fields.get("training", {}), len(list(saved.glob("rng_state*")))
    if isinstance(options := training.get("accelerator_config"), dict) and options.get("split_batches"):
        processes = min(processes, 1)
    size = read_json(saved / STATE)["train_batch_size"] * training.get("gradient_accumulation_steps", 1) * processes
    return {
        "settings": _settings(fields),
        "step_size": size,
        "model": {"name": fields["model"].get("name")},
        "data": {"name": fields["data"].get("train", "")},
        "kept": {"num_train_epochs": training.get("num_train_epochs", 10 if fields["task"] == "diffusion" else 3)},
    }


def check_settings(first: dict[str, Any], recipe: Recipe, args: TrainingArguments, saved: Path) -> None:
    """All that can be told before anything is loaded."""
    defaults = _settings(as_fields(Recipe()))
    then, now = defaults | first["settings"], _settings(as_fields(recipe))
    if then["data.too_long"] == "error" and (then["data.streaming"] or now["data.too_long"] == "error"):
        for key in "data.too_long", "data.max_length":  # no sample has been cut
            then[key] = now.get(key)
    for how, starts in _DIFFERENCES.items():
        for key in sorted(key for key in then | now if key.startswith(starts) and then.get(key) != now.get(key)):
            raise _refusal(saved, how, f"{key} was {_spelt(then.get(key))}, and is {_spelt(now.get(key))} here")
    if first["step_size"] and first["step_size"] != step_size(args):
        raise _refusal(
            saved,
            "with another step size",
            f"{first['step_size']:,} samples, and {step_size(args):,} here (training.per_device_train_batch_size, "
            "times gradient_accumulation_steps, times processes)",
        )
    name = str(recipe.model.name)
    if name != first["model"]["name"] or Path(name).expanduser().exists():  # the hub's cache gains files over time
        _check_source(
            first, "model", name, model_content(name, recipe.model), lambda one: model_content(one, recipe.model), saved
        )


def check_data(first: dict[str, Any], now: dict[str, Any], saved: Path) -> None:
    name = now["data"]["name"]
    if "content" in first["data"]:
        _check_source(first, "data", name, now["data"]["content"], lambda one: None, saved)
    elif name != first["data"]["name"]:
        _check_source(first, "data", name, files_content(name), files_content, saved)
    if "tokens" not in first:
        if now["settings"]["task"] in ("sft", "classify"):  # DPO tells from its stored scores
            say_once(
                f"{saved} does not record its tokens. Where this release reads the rows more exactly "
                "(docs/chat-templates.md), they differ from those that were trained so far."
            )
    elif first["tokens"] != now["tokens"]:
        if first["template"] != now["template"]:
            was, name = _spelt(first["template"]), _spelt(now["template"])
            raise _refusal(saved, "on other data", f"data.chat_template was {was}, and is {name} here")
        say_once(f"The data is that of {saved}, but its tokens differ from those that were trained so far.")


def _check_source(
    first: dict[str, Any], kind: str, name: str, content: str | None, measure: Callable[[str], str | None], saved: Path
) -> None:
    before = first[kind]["name"]
    was = first[kind].get("content") or measure(str(before))
    how, key = ("on other data", "data.train") if kind == "data" else ("from another model", "model.name")
    if was == content and (content or before == name):
        return
    if content and not was:
        say_once(f"{saved} was trained with {key}={before}, which is gone, so {name} cannot be compared with it.")
    else:
        moved = f"{key} was {before}, and {name} holds something else"
        raise _refusal(saved, how, moved if before != name else f"the content of {key}={name} has changed since")


def _refusal(saved: Path, how: str, difference: str) -> SnugpackError:
    return SnugpackError(
        f"{saved} was trained {how}: {difference}. Resume it as it began, or begin a new run in another "
        f"training.output_dir without training.resume_from_checkpoint."
    )


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    training = {name: getattr(TrainingArguments, name) for name in _TRAINING} | fields.get("training", {})
    training["optim"] = str(getattr(training["optim"], "value", training["optim"])).removesuffix("_fused")
    starts = sum(_DIFFERENCES.values(), ())
    every = _flat(fields | {"training": {name: training[name] for name in _TRAINING}})
    return {key: value for key, value in every if key.startswith(starts) and not _is_free(key)}


def _is_free(key: str) -> bool:
    return key in _FREE or key.startswith(("data.train.", "data.eval."))


def _flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _spelt(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)

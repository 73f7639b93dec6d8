"""``task=classify``: learn a class, or a number, for each text or pair of texts."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification, TrainingArguments

from snugpack.data.classes import NO_LABEL, as_classes, as_numbers, class_ids, find_classes, is_scale
from snugpack.data.held_out import named_sets
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.losses.classification import Classification
from snugpack.notices import logger, say_once
from snugpack.objective import TokenObjective
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets, encoder_stores, open_encoder, with_held_out
from snugpack.tasks.folder import whole_files
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import token_preview
from snugpack.tasks.token_job import token_job
from snugpack.trainer import Trainer
from snugpack.trainer.scoring import score_rows

PREDICTIONS = "predictions.jsonl"
_START_BARE = "Start from a model without a classification head."


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    return token_preview(recipe, args, _load(recipe, args)[0], TokenObjective(Classification(), recipe.packing))


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    sets, classes = _load(recipe, args)
    objective, names = TokenObjective(Classification(), recipe.packing), classes or ["value"]

    def finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
        summary: dict[str, Any] = {"classes": classes} if classes else {}
        if held := named_sets(sets.eval):
            predictions = {name: list(_predictions(trainer, objective, rows, classes)) for name, rows in held.items()}
            summary |= _write_predictions(predictions, trainer, folder, classes)
        return summary

    return token_job(
        recipe,
        args,
        sets,
        objective,
        adapt=lambda base: {"task_type": "SEQ_CLS", "modules_to_save": _head_names(base)},
        finish=finish,
        auto=AutoModelForSequenceClassification,
        id2label=dict(enumerate(names)),
        label2id={name: index for index, name in enumerate(names)},
        problem_type="single_label_classification" if classes else "regression",
    )


def _load(recipe: Recipe, args: TrainingArguments) -> tuple[Datasets, list[str]]:
    """The data, and the names of the classes; none for regression."""
    if recipe.data.too_long == "split":
        raise SnugpackError("A label belongs to the whole text, so task=classify cannot split. Use truncate or drop.")
    config, tokenizer, data = open_encoder(recipe)
    if config.problem_type == "multi_label_classification":
        raise SnugpackError("task=classify gives a sample one label. For several, use snugpack.Trainer.")
    sets = encoder_stores(data, tokenizer, labelled=True)
    classes: list[str] = []
    if config.problem_type != "regression" and config.num_labels != 1:
        has_own = _has_head(recipe, config) or "num_labels" in recipe.model.config
        own = [config.id2label[index] for index in range(config.num_labels)] if has_own else []
        if not _minus_one_is_class(sets[0], own):
            names = [data.name(), *(own.name("eval") for own in data.eval_sets().values())]
            sets = list(map(_labelled, sets, names))
        elif not own and set(sets[0].facts["labels"]) == {NO_LABEL, "0", "1"}:
            say_once(
                "The label -1 is trained as a class, as on a scale of -1, 0, 1. If it marks rows without a label, "
                "set model.config.num_labels=2."
            )
        classes = _classes(recipe, own, sets[0])
    elif _has_head(recipe, config) and config.num_labels != 1:
        raise SnugpackError(f"The head of {recipe.model.name} is for classes. {_START_BARE}")
    return with_held_out(recipe, args, tokenizer.stock, [_with_targets(rows, classes) for rows in sets]), classes


def for_trained_head(rows: Store, name: str, config: Any) -> Store:
    """The rows that training would keep, with their labels as the model's head numbers them."""
    classes = [config.id2label[index] for index in range(config.num_labels)] if config.num_labels > 1 else []
    rows.extras["number"] = np.arange(len(rows))
    return _with_targets(_labelled(rows, name) if classes and NO_LABEL not in classes else rows, classes)


def _with_targets(rows: Store, classes: list[str]) -> Store:
    labels = _labels(rows)
    rows.extras["label"] = as_classes(labels, classes, rows.where) if classes else as_numbers(labels, rows.where)
    return rows


def _labels(rows: Store) -> list[str]:
    return [rows.facts["labels"][number] for number in rows.extras["number"]]


def _minus_one_is_class(rows: Store, own: list[str]) -> bool:
    """Whether the label -1 names a class. ``own`` are the classes of the model's head, if it has one."""
    labels = set(rows.facts["labels"])
    if NO_LABEL in own:
        return True
    fits_without = len(labels) == len(own) + 1 and bool(own)
    return NO_LABEL in labels and not rows.facts["class_label"] and not fits_without and is_scale(labels)


def _labelled(rows: Store, name: str) -> Store:
    missing = np.array([label == NO_LABEL for label in _labels(rows)])
    if missing.all():
        raise SnugpackError(f"Every label in {name} is -1, which marks a row that has none. Use labelled data.")
    if not missing.any():
        return rows
    say_once(
        f"{name}: skipped {missing.sum():,} rows with the label -1, which marks a row that has none; the first is "
        f"{rows.where(int(missing.argmax()))}. If it is a class, give it a name."
    )
    return rows.select(np.flatnonzero(~missing))


def _classes(recipe: Recipe, own: list[str], rows: Store) -> list[str]:
    """A model that already has a head keeps its classes, if the labels are their names or numbers."""
    classes = find_classes(_labels(rows), rows.where)
    if own and set(classes) <= class_ids(own).keys():
        classes = [
            str(index) if name == f"LABEL_{index}" and name not in classes else name for index, name in enumerate(own)
        ]
    elif own and len(classes) != len(own):
        raise SnugpackError(
            f"{recipe.data.name()} has {len(classes):,} classes, but the head of {recipe.model.name} has "
            f"{len(own):,}. {_START_BARE}"
        )
    if len(classes) < 2:
        raise SnugpackError(f"Every label in {recipe.data.name()} is {classes[0]}, so there is nothing to learn.")
    doubt = ". If -1 marks rows that have no label, remove them." * (classes == [NO_LABEL, "0", "1"])
    logger.info(f"{len(classes):,} classes: {', '.join(classes[:20])}{', ...' * (len(classes) > 20)}{doubt}")
    return classes


def _has_head(recipe: Recipe, config: Any) -> bool:
    saved_as = config.architectures or ()
    return recipe.model.init == "pretrained" and any(name.endswith("ForSequenceClassification") for name in saved_as)


def _head_names(model: Any) -> list[str]:
    """What may have started at random, and so has to train and be saved beside a LoRA."""
    base = model.base_model
    names = [
        name for name, child in model.named_children() if child is not base and any(True for _ in child.parameters())
    ]
    return names + ["pooler"] * (getattr(base, "pooler", None) is not None)


def _predictions(
    trainer: Trainer, objective: TokenObjective, rows: Store, classes: list[str]
) -> Iterator[dict[str, Any]]:
    """In the order of the file."""
    trainer.model_wrapped.eval()
    for index, (logits,) in sorted(score_rows(trainer, objective, rows, range(len(rows)))):
        file, number = rows.sources[index].tolist()
        entry = {"file": rows.files[file], "row": number}
        if not classes:
            label = float(rows.facts["labels"][rows.extras["number"][index]])
            yield entry | {"label": label, "prediction": logits.item()}
            continue
        probability, best = logits.softmax(0).max(0)
        label_name = classes[rows.extras["label"][index]]
        yield entry | {"label": label_name, "prediction": classes[int(best)], "probability": float(probability)}


def _write_predictions(
    predictions: dict[str, list[dict[str, Any]]], trainer: Trainer, folder: Path, classes: list[str]
) -> dict[str, Any]:
    entries = [({"set": name} if name else {}) | entry for name, own in predictions.items() for entry in own]
    with whole_files(folder) as staging:
        if trainer.args.should_save:
            lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
            (staging / PREDICTIONS).write_text("".join(lines), encoding="utf-8")
    right = {name: fmean(one["prediction"] == one["label"] for one in own) for name, own in predictions.items()}
    named = {f"eval_{name}_accuracy": share for name, share in right.items() if name}
    scores = {"eval_accuracy": fmean(right.values()), **named} if classes else {}
    return scores | {"predictions": str(folder / PREDICTIONS)}

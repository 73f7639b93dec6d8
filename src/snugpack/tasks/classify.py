"""``task=classify``: learn a class, or a number, for each text or pair of texts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, TrainingArguments

from snugpack import models
from snugpack.data.classes import as_classes, as_numbers, class_ids, find_classes
from snugpack.data.encoder_store import Passages
from snugpack.errors import SnugpackError, logger
from snugpack.objectives.classify import ClassifyObjective
from snugpack.settings.recipe import Recipe
from snugpack.tasks.encoder import as_text, check_budget, open_encoder, read_passages
from snugpack.tasks.folder import whole_files
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import text_preview
from snugpack.tasks.sft import save_merged
from snugpack.tasks.text import Text
from snugpack.trainer import Trainer

PREDICTIONS = "predictions.jsonl"
_START_BARE = "Start from a model without a classification head."
_CHUNK = 1024  # samples whose predictions are held at once


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    return text_preview(recipe, args, _load(recipe, args)[0], ClassifyObjective)


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    text, classes = _load(recipe, args)
    objective = ClassifyObjective(recipe.packing)
    check_budget(text, objective, args)
    names = classes or ["value"]
    loading = {
        "auto": AutoModelForSequenceClassification,
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": "single_label_classification" if classes else "regression",
    }
    base = models.load_base(recipe.model, args, **loading)
    models.keep_unnamed_base(base, recipe.model, args)
    model = models.add_lora(base, recipe.model.lora, task_type="SEQ_CLS", modules_to_save=_head_names(base))
    objective.refuse_inputs_of(model)

    def finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
        figures: dict[str, Any] = {"packed": not objective.padded, **({"classes": classes} if classes else {})}
        if text.eval is not None:
            figures |= _write_predictions(
                _predictions(trainer, objective, text.eval, classes), trainer, folder, classes
            )
        return figures | save_merged(recipe.model, trainer, folder, **loading)

    return Job(
        model=model, objective=objective, train=text.train, eval=text.eval, tokenizer=text.tokenizer, finish=finish
    )


def _load(recipe: Recipe, args: TrainingArguments) -> tuple[Text, list[str]]:
    """The data, and the names of the classes; none for regression."""
    if recipe.data.too_long == "split":
        raise SnugpackError("A label belongs to the whole text, so task=classify cannot split. Use truncate or drop.")
    config, tokenizer = open_encoder(recipe)
    if config.problem_type == "multi_label_classification":
        raise SnugpackError("task=classify gives a sample one label. For several, use snugpack.Trainer.")
    sets = read_passages(recipe, config, tokenizer, labelled=True)
    classes = [] if config.problem_type == "regression" or config.num_labels == 1 else _classes(recipe, config, sets[0])
    if not classes and _has_head(recipe, config) and config.num_labels != 1:
        raise SnugpackError(f"The head of {recipe.model.name} is for classes. {_START_BARE}")
    for rows in sets:
        labels = rows.facts["labels"]
        rows.targets = as_classes(labels, classes, rows.where) if classes else as_numbers(labels, rows.where)
    return as_text(recipe, args, tokenizer, sets), classes


def _classes(recipe: Recipe, config: Any, rows: Passages) -> list[str]:
    """A model that already has a head keeps its classes, if the labels are their names or numbers."""
    classes = find_classes(rows.facts["labels"], rows.where)
    if _has_head(recipe, config) or "num_labels" in recipe.model.config:
        own = [config.id2label[index] for index in range(config.num_labels)]
        if set(classes) <= class_ids(own).keys():
            classes = [
                str(index) if name == f"LABEL_{index}" and name not in classes else name
                for index, name in enumerate(own)
            ]
        elif len(classes) != len(own):
            raise SnugpackError(
                f"{recipe.data.train} has {len(classes):,} classes, but the head of {recipe.model.name} has "
                f"{len(own):,}. {_START_BARE}"
            )
    if len(classes) < 2:
        raise SnugpackError(f"Every label in {recipe.data.train} is {classes[0]}, so there is nothing to learn.")
    logger.info(f"{len(classes):,} classes: {', '.join(classes[:20])}{', ...' * (len(classes) > 20)}")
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
    trainer: Trainer, objective: ClassifyObjective, rows: Passages, classes: list[str]
) -> Iterator[dict[str, Any]]:
    """In the order of the file. Every process makes all of them, because sharded ones have to keep in step."""
    budget = trainer.budget or objective.extent(rows, trainer.args.device.type).ceiling
    for start in range(0, len(rows), _CHUNK):
        indices = range(start, min(start + _CHUNK, len(rows)))
        samples = [rows[index] for index in indices]
        with trainer.accelerator.autocast():
            logits = objective.logits(trainer.model_wrapped, samples, budget)
        for index, sample, own in zip(indices, samples, logits, strict=True):
            file, number = rows.sources[index].tolist()
            entry = {"file": rows.files[file], "row": number}
            if not classes:
                yield entry | {"label": float(rows.facts["labels"][sample.row]), "prediction": own.item()}
                continue
            probability, best = own.softmax(0).max(0)
            yield entry | {
                "label": classes[sample.label],
                "prediction": classes[int(best)],
                "probability": float(probability),
            }


def _write_predictions(
    predictions: Iterator[dict[str, Any]], trainer: Trainer, folder: Path, classes: list[str]
) -> dict[str, Any]:
    entries = list(predictions)
    with whole_files(folder) as staging:
        if trainer.args.should_save:
            lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
            (staging / PREDICTIONS).write_text("".join(lines), encoding="utf-8")
    right = sum(entry["prediction"] == entry["label"] for entry in entries)
    return {**({"eval_accuracy": right / len(entries)} if classes else {}), "predictions": str(folder / PREDICTIONS)}

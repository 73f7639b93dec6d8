"""``task=classify``: learn a class, or a number, for each text or pair of texts."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification

from snugpack.data.classes import NO_LABEL, as_classes, as_numbers, class_ids, find_classes, is_scale, may_mean_no_label
from snugpack.data.samples import Splits
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.losses.classification import Classification
from snugpack.notices import logger, say_once
from snugpack.report.scores import Scored, label_figures
from snugpack.run.checkpoint import staged
from snugpack.runner import Runner
from snugpack.runner.scoring import score_rows
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.tasks.text import EncoderTask
from snugpack.trainer import Trainer

PREDICTIONS = "predictions.jsonl"
_START_BARE = "Start from a model without a classification head."


class ClassifyTask(EncoderTask):
    auto = AutoModelForSequenceClassification
    labelled = True
    scoring_loss = Classification
    classes: list[str]  # their names, once the data has been read; none for regression

    def loss(self) -> Classification:
        return Classification()

    def read_data(self) -> Splits:
        if self.recipe.data.too_long == "split":
            raise SnugpackError(
                "A label belongs to the whole text, so task=classify cannot split. Use truncate or drop."
            )
        if self.opened.config.problem_type == "multi_label_classification":
            raise SnugpackError("task=classify gives a sample one label. For several, use snugpack.Trainer.")
        return super().read_data()

    def split(self, train: Store, held: dict[str, Store]) -> Splits:
        """The classes are those of all rows, so they are found before any is held out."""
        recipe, config = self.recipe, self.opened.config
        self.classes = []
        if config.problem_type != "regression" and config.num_labels != 1:
            has_own = _has_head(recipe, config) or "num_labels" in recipe.model.config
            own = _names_in(config) if has_own else []
            if not _minus_one_is_class(train, own):
                train = _labelled(train, recipe.data.name())
                held = {
                    name: _labelled(held[name], data.name("eval")) for name, data in recipe.data.eval_sets().items()
                }
            elif not own and may_mean_no_label(train.facts.labels):
                count = len(set(train.facts.labels))
                raise SnugpackError(
                    f"{train.where(list(train.facts.labels).index(NO_LABEL))}: the label -1 may be a class, or mark a "
                    f"row without one. Set model.config.num_labels={count} to train it, or {count - 1} to skip it."
                )
            self.classes = _classes(recipe, own, train)
        elif _has_head(recipe, config) and config.num_labels != 1:
            raise SnugpackError(f"The head of {recipe.model.name} is for classes. {_START_BARE}")
        train = _with_targets(train, self.classes)
        return super().split(train, {name: _with_targets(rows, self.classes) for name, rows in held.items()})

    def config_changes(self) -> dict[str, Any]:
        names = self.classes or ["value"]
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": "single_label_classification" if self.classes else "regression",
        }

    def adapt(self, base: Any) -> dict[str, Any]:
        """What may have started at random has to train, and be saved beside a LoRA."""
        children = (name for name, child in base.named_children() if child is not base.base_model)
        names = [name for name in children if list(base.get_submodule(name).parameters())]
        if getattr(base.base_model, "pooler", None) is not None:
            names.append("pooler")
        return {"task_type": "SEQ_CLS", "modules_to_save": names}

    def finish(self, trainer: Trainer, folder: Path) -> dict[str, Any]:
        summary: dict[str, Any] = {"classes": self.classes} if self.classes else {}
        if self.data.held:
            runner = Runner(trainer.model_wrapped.eval(), self.planner, trainer.accelerator)
            runner.budget = trainer.budget
            predictions = {
                name: list(_predictions(runner, rows, self.classes)) for name, rows in self.data.held.items()
            }
            summary |= _write_predictions(predictions, trainer, folder, self.classes)
        return super().finish(trainer, folder) | summary

    def read_for_trained_model(self, data: Data, split: str) -> Store:
        """Keep the rows that training would keep, with their labels as the model's head numbers them."""
        config, rows = self.opened.config, self.read(data, split)
        classes = _names_in(config) if config.num_labels > 1 else []
        if classes and NO_LABEL not in classes:
            rows = _labelled(rows, data.name(split))
        return _with_targets(rows, classes)

    def figures(self, rows: Store, scored: Scored) -> dict[str, Any]:
        return label_figures(rows, scored)


def _names_in(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def _with_targets(rows: Store, classes: list[str]) -> Store:
    labels = _labels(rows)
    rows.extras["label"] = as_classes(labels, classes, rows.where) if classes else as_numbers(labels, rows.where)
    return rows


def _labels(rows: Store) -> list[str]:
    return [rows.facts.labels[number] for number in rows.extras["number"]]


def _minus_one_is_class(rows: Store, own: list[str]) -> bool:
    """Whether the label -1 names a class. ``own`` are the classes of the model's head, if it has one."""
    labels = set(rows.facts.labels)
    if NO_LABEL in own:
        return True
    fits_without = len(labels) == len(own) + 1 and bool(own)
    return NO_LABEL in labels and not rows.facts.class_label and not fits_without and is_scale(labels)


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
    shown = ", ".join(classes if len(classes) <= 20 else [*classes[:20], "..."])
    logger.info(f"{len(classes):,} classes: {shown}")
    return classes


def _has_head(recipe: Recipe, config: Any) -> bool:
    saved_as = config.architectures or ()
    return recipe.model.init == "pretrained" and any(name.endswith("ForSequenceClassification") for name in saved_as)


def _predictions(runner: Runner, rows: Store, classes: list[str]) -> Iterator[dict[str, Any]]:
    """Yield them in the order of the file."""
    for index, (logits,) in score_rows(runner, rows, range(len(rows))):
        file, number = rows.sources[index].tolist()
        entry = {"file": rows.files[file], "row": number}
        if not classes:
            label = float(rows.facts.labels[rows.extras["number"][index]])
            yield entry | {"label": label, "prediction": logits.item()}
            continue
        probability, best = logits.softmax(0).max(0)
        label_name = classes[rows.extras["label"][index]]
        yield entry | {"label": label_name, "prediction": classes[int(best)], "probability": float(probability)}


def _write_predictions(
    predictions: dict[str, list[dict[str, Any]]], trainer: Trainer, folder: Path, classes: list[str]
) -> dict[str, Any]:
    entries = [({"set": name} if name else {}) | entry for name, own in predictions.items() for entry in own]
    with staged(folder) as staging:
        if trainer.args.should_save:
            lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
            (staging / PREDICTIONS).write_text("".join(lines), encoding="utf-8")
    right = {name: fmean(one["prediction"] == one["label"] for one in own) for name, own in predictions.items()}
    named = {f"eval_{name}_accuracy": share for name, share in right.items() if name}
    scores = {"eval_accuracy": fmean(right.values()), **named} if classes else {}
    return scores | {"predictions": str(folder / PREDICTIONS)}

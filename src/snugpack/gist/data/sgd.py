"""Schema-Guided Dialogue and SGD-X into records of the D3ST format. No torch."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from snugpack.errors import SnugpackError
from snugpack.files import read_json, replacing
from snugpack.gist.data.schemas import Json
from snugpack.gist.data.sgd_draws import Service, number_draws
from snugpack.gist.data.sgd_turns import Conversion, records

SPLITS = ("train", "dev", "test")
VARIANTS = ("v1", "v2", "v3", "v4", "v5")

NOTICE = """\
The JSON files in this folder are adapted from the Schema-Guided Dialogue dataset (Rastogi et al., 2020) and, for
v1 to v5, from SGD-X (Lee et al., 2022): https://github.com/google-research-datasets/dstc8-schema-guided-dialogue

snugpack made one record of each user turn, and may have replaced the names of slots and values by shuffled ids.

Like the originals, these files are licensed under CC BY-SA 4.0 and come without warranty:
https://creativecommons.org/licenses/by-sa/4.0/
"""


def convert(source: Path, out: Path, how: Conversion, *, overwrite: bool = True) -> dict[str, int]:
    """Write every split that ``source`` holds. Returns the number of samples in each file."""
    splits = [split for split in SPLITS if any((source / split).glob("dialogues_*.json"))]
    if not splits:
        raise SnugpackError(
            f"{source} has no train/, dev/ or test/ folder with dialogues_*.json files. "
            "Give the folder of the Schema-Guided Dialogue dataset, unpacked."
        )
    variants = VARIANTS if how.dataset_name == "sgd_x" else ("",)
    if not overwrite:
        _refuse_to_overwrite([out / variant for variant in variants], splits)
    schemas = {(split, variant): _services(source, split, variant) for split in splits for variant in variants}
    counts: dict[str, int] = {}
    for split in splits:
        counts |= _write(source / split, {out / v / f"{split}.json": schemas[split, v] for v in variants}, how)
    for variant in variants:
        with replacing(out / variant / "NOTICE.txt") as draft:
            draft.write_text(NOTICE, encoding="utf-8")
    return counts


def _refuse_to_overwrite(folders: list[Path], splits: list[str]) -> None:
    for folder in folders:
        taken = [path for split in splits if (path := folder / f"{split}.json").exists()]
        notice = folder / "NOTICE.txt"
        if notice.exists() and notice.read_text("utf-8", "replace") != NOTICE:
            taken.append(notice)
        if taken:
            raise SnugpackError(f"{taken[0]} already exists. Choose another --out, or add --overwrite.")


def _write(folder: Path, targets: dict[Path, dict[str, Service]], how: Conversion) -> dict[str, int]:
    """All wordings are written in one pass over the dialogues."""
    counts = dict.fromkeys(targets, 0)
    draws = number_draws(_openers(folder), how.dialogues_per_draw, how.seed) if how.dialogues_per_draw > 1 else {}
    with ExitStack() as stack:
        files = {
            path: stack.enter_context(stack.enter_context(replacing(path)).open("w", encoding="utf-8"))
            for path in targets
        }
        for where, dialogue in _dialogues(folder):
            with _blaming(where):
                draw = draws[dialogue["dialogue_id"]] if draws else None
                for path, services in targets.items():
                    for record in records(dialogue, draw, folder.name, services, how):
                        files[path].write(",\n" if counts[path] else "[\n")
                        files[path].write(json.dumps(record, ensure_ascii=False))
                        counts[path] += 1
        for path, file in files.items():
            file.write("\n]\n" if counts[path] else "[]\n")
    return {str(path): count for path, count in counts.items()}


def _dialogues(folder: Path) -> Iterator[tuple[str, Json]]:
    for source in sorted(folder.glob("dialogues_*.json")):
        dialogues = read_json(source)
        if not isinstance(dialogues, list):
            raise SnugpackError(f"{source} must hold a JSON array of dialogues.")
        yield from ((f"{source}, dialogue {number}", dialogue) for number, dialogue in enumerate(dialogues, 1))


def _openers(folder: Path) -> dict[str, str]:
    """Each dialogue's id and first service."""
    openers = {}
    for where, dialogue in _dialogues(folder):
        with _blaming(where):
            services = (str(frame["service"]) for turn in dialogue["turns"] for frame in turn["frames"])
            openers[dialogue["dialogue_id"]] = next(services, "")
    return openers


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except SnugpackError as error:
        raise SnugpackError(f"{where}: {error}") from None
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        raise SnugpackError(f"{where}: {_fault(error)}") from None


def _fault(error: Exception) -> str:
    what = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return f"this is not SGD's layout, or does not match its schema ({what})."


def _schema(path: Path) -> list[Json]:
    if not path.is_file():
        raise SnugpackError(f"The schema {path} is missing. It comes with the Schema-Guided Dialogue dataset.")
    services = read_json(path)
    try:
        for service in services:
            texts = [service["service_name"], service["description"]]
            texts += [part[key] for part in service["slots"] + service["intents"] for key in ("name", "description")]
            texts += [value for slot in service["slots"] if slot["is_categorical"] for value in slot["possible_values"]]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError("names, descriptions and values must be text")
    except (KeyError, TypeError) as error:
        raise SnugpackError(f"{path}: {_fault(error)}") from None
    return list(services)


def _services(source: Path, split: str, variant: str) -> dict[str, Service]:
    originals = worded = _schema(source / split / "schema.json")
    if variant:
        path = source / "sgd_x" / "data" / variant / split / "schema.json"
        worded = _schema(path)
        if _shape(worded) != _shape(originals):
            raise SnugpackError(f"{path} does not list as many services, slots and intents as {split}/schema.json.")
    train = source / "train" / "schema.json"
    seen = {service["service_name"] for service in _schema(train)} if train.is_file() else None
    return {
        a["service_name"]: Service(a, b, None if seen is None else a["service_name"] in seen)
        for a, b in zip(originals, worded, strict=True)
    }


def _shape(services: list[Json]) -> list[tuple[list[int], int]]:
    return [([len(slot.get("possible_values", ())) for slot in s["slots"]], len(s["intents"])) for s in services]

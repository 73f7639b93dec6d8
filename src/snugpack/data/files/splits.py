"""Which files, sheets or splits are for training and which are held out, told by their names."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from snugpack.errors import BadFile

_TRAINING = ("train", "training", "trn")
_HELD = (
    *("validation", "validate", "valid", "val", "dev", "eval", "evals", "evaluation"),
    *("test", "testing", "tests", "tst", "holdout", "heldout"),
)
_FILLERS = ("data", "dataset", "set", "split", "part", "of", "shard", "copy", "final", "v", "sft", "prefs")
_JOINED = re.compile(f"({'|'.join((*_TRAINING, *_HELD))})(?:data|dataset|set|split)s?")
_MOST_NAMED = 10
_PROSE = {".txt", ".text", ".md"}


def choose(names: Sequence[str], split: str, whole: str) -> list[str]:
    """Those of ``names``, which are paths within ``whole``, that ``split`` (``train`` or ``eval``) should read."""
    marks = _marks(names)
    training, held = ([name for name in names if marks[name] in words] for words in (_TRAINING, _HELD))
    if split == "train":
        if training and (held or any(map(_is_plain, training))):
            return training
        if len(held) < len(names):
            return [name for name in names if marks[name] not in _HELD]
        if any(map(_is_plain, held)):
            raise BadFile(f"{whole} has no train split, only {some(held)}. To train on that, name it itself.")
    elif held:
        word = min((marks[name] for name in held), key=_HELD.index)
        return [name for name in held if marks[name] == word]
    elif training:
        raise BadFile(
            f"{whole} has no validation or test split, only {some(names)}. "
            "Name the file to evaluate on, or hold some rows out with data.eval_share."
        )
    return list(names)


def is_held_out(name: str) -> bool:
    return _marks([name])[name] in _HELD


def _marks(names: Sequence[str]) -> dict[str, str]:
    """The word that makes each name a split, or nothing.

    Documents are named for their subject, so ``blood_test.txt`` is no split unless it has a twin such as ``blood.txt``.
    """
    twins: dict[tuple[str, ...], set[str]] = {}
    marks = {name: _mark(name) for name in names} | _run_together(names)
    for name, mark in marks.items():
        twins.setdefault(_subject(name), set()).add(mark)
    return {
        name: mark if _is_plain(name) or not _is_prose(name) or len(twins[_subject(name)]) > 1 else ""
        for name, mark in marks.items()
    }


def _run_together(names: Sequence[str]) -> dict[str, str]:
    """``mytest`` is held out beside ``mytrain``, though ``latest`` alone is not."""
    lowered, marks = {name.lower(): name for name in names}, dict[str, str]()
    for own, name in lowered.items():
        before, found, after = own.rpartition("train")
        for word in _HELD if found and not _mark(name) else ():
            twin = lowered.get(before + word + after)
            if twin:
                marks |= {name: "train", twin: word}
    return marks


def _mark(name: str) -> str:
    """The innermost part of the path that says nothing else decides, or else the outermost that has such a word."""
    parts = [
        words for words in map(_words, name.split("/")) if bool(_among(words, _TRAINING)) != bool(_among(words, _HELD))
    ]
    plain = [words for words in parts if not _rest(words)]
    return _among(plain[-1] if plain else parts[0], (*_TRAINING, *_HELD))[0] if parts else ""


def _is_plain(name: str) -> bool:
    return any(_among(words, (*_TRAINING, *_HELD)) and not _rest(words) for words in map(_words, name.split("/")))


def _is_prose(name: str) -> bool:
    return bool(_PROSE.intersection(PurePosixPath(name.lower()).suffixes))


def _subject(name: str) -> tuple[str, ...]:
    return tuple(word for part in name.split("/") for word in _rest(_words(part)))


def _words(part: str) -> list[str]:
    """``TrainSet_v2.jsonl`` gives ``train``, ``set`` and ``v``."""
    stem = re.sub(r"\.(nd)?(jsonl?|[ct]sv|te?xt|md|parquet|xlsx)(\.\w+)?$", "", part, flags=re.IGNORECASE)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=h[eo]ld)[ _-](?=out)", "", spaced))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]


def _among(words: list[str], known: Collection[str]) -> list[str]:
    return [word for word in words if word in known]


def _rest(words: list[str]) -> list[str]:
    return [word for word in words if word not in (*_TRAINING, *_HELD, *_FILLERS)]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)

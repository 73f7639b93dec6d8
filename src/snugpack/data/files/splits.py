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
_ODD = ("tests", "testing", "validate")  # words that seldom name a split within a longer name
_FILLERS = ("data", "dataset", "set", "split", "part", "of", "shard", "copy", "final", "v", "sft", "prefs")
_WHOLES = ("all", "full", "whole", "complete", "combined", "merged", "raw", "original", "unsupervised")
_JOINED = re.compile(f"({'|'.join((*_TRAINING, *_HELD))})(?:data|dataset|set|split)s?")
_MOST_NAMED = 10
_PROSE = {".txt", ".text", ".md", ".markdown"}


def choose(names: Sequence[str], split: str, whole: str) -> list[str]:
    """Those of ``names``, which are paths within ``whole``, that ``split`` (``train`` or ``eval``) should read."""
    marks = _marks(names)
    training, held = ([name for name in names if marks[name] in words] for words in (_TRAINING, _HELD))
    if split == "train":
        if _are_splits(training, names) and (held or any(map(_is_plain, training))):
            return training
        if len(held) < len(names):
            return [name for name in names if name not in held]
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


def in_doubt(names: Sequence[str]) -> list[str]:
    """Return those that may be either training data or not: ``blood_test``, or ``bus`` beside ``train`` alone."""
    marks, twins = _marks(names), _twins(names)
    training, held = ([name for name in names if marks[name] in words] for words in (_TRAINING, _HELD))
    others = [name for name in names if not marks[name]]
    if any(map(_is_plain, training)) and not held:
        return others
    if _are_splits(training, names):  # what the splits were made from is left out, but another topic must not be
        known = {*_WHOLES, *(word for name in (*training, *held) for word in _subject(name))}
        return [name for name in others if not known.issuperset(_subject(name))]
    if not others:
        return []
    has_topics = len(set(map(_subject, others))) > 1
    unclear = [
        name for name in held if name not in twins and (not _is_plain(name) or (has_topics and marks[name] == "dev"))
    ]
    return unclear + [name for name in others if _opens_as_held(name) and not _is_markdown(name)]


def is_split(name: str) -> bool:
    return bool(_mark(name))


def _opens_as_held(name: str) -> bool:
    """As ``test_sentences.txt`` does, but not ``blood_test.txt``."""
    return _is_prose(name) and _words(name.rpartition("/")[2])[:1] in (["test"], ["val"], ["valid"], ["eval"])


def _are_splits(training: Sequence[str], names: Sequence[str]) -> bool:
    """``train`` is one, and so is ``math_train`` beside ``math_test``; ``train_tickets`` need not be."""
    return any(map(_is_plain, training)) or not _twins(names).isdisjoint(training)


def role_of(word: str) -> str | None:
    """Return ``train`` or ``eval`` for a split's name, as in a column."""
    word = word.strip().lower()
    return "train" if word in _TRAINING else "eval" if word in _HELD else None


def _marks(names: Sequence[str]) -> dict[str, str]:
    """The word that makes each name a split, or nothing.

    A name that says more may be a subject, unless it has a twin as ``blood_test`` has in ``blood``. It is one for a
    document, and for ``unit_tests`` or ``dev_tools`` among other subjects.
    """
    marks, twins = _worded(names), _twins(names)
    subjects = len({_subject(name) for name in names if not marks[name]})

    def is_subject(name: str) -> bool:
        if _is_markdown(name) and subjects and marks[name] not in ("train", "test", "val"):
            return True  # a manual has pages on training and on testing
        if _is_plain(name) or name in twins:
            return False
        is_odd = marks[name] in _ODD or (marks[name] == "dev" and _words(name.rpartition("/")[2])[0] == "dev")
        return _is_prose(name) or (is_odd and subjects > 1)

    return {name: "" if mark and is_subject(name) else mark for name, mark in marks.items()}


def _worded(names: Sequence[str]) -> dict[str, str]:
    return {name: _mark(name) for name in names} | _run_together(names)


def _twins(names: Sequence[str]) -> set[str]:
    """Return the names that differ from another only in their word for a split."""
    marks, by_subject = _worded(names), dict[tuple[str, ...], set[str]]()
    for name, mark in marks.items():
        by_subject.setdefault(_subject(name), set()).add(mark)
    return {name for name in names if len(by_subject[_subject(name)]) > 1} | _run_together(names).keys()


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


def _is_markdown(name: str) -> bool:
    return not {".md", ".markdown"}.isdisjoint(PurePosixPath(name.lower()).suffixes)


def _subject(name: str) -> tuple[str, ...]:
    return tuple(word for part in name.split("/") for word in _rest(_words(part)))


def _words(part: str) -> list[str]:
    """``TrainSet_v2.jsonl`` gives ``train``, ``set`` and ``v``."""
    stem = re.sub(r"\.(nd)?(jsonl?|[ct]sv|te?xt|md|markdown|parquet|xlsx)(\.\w+)?$", "", part, flags=re.IGNORECASE)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=h[eo]ld)[ _-](?=out)", "", spaced))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]


def _among(words: list[str], known: Collection[str]) -> list[str]:
    return [word for word in words if word in known]


def _rest(words: list[str]) -> list[str]:
    return [word for word in words if word not in (*_TRAINING, *_HELD, *_FILLERS)]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)

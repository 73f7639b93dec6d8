"""The data files in a folder, or among those that a glob matches."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from snugpack.data.files.parse import ENDINGS, PICTURE_ENDING, kind_of, suffixes
from snugpack.data.files.splits import choose, is_held_out, some
from snugpack.errors import SnugpackError
from snugpack.files import cache_folder
from snugpack.notices import say_once

_HIDDEN = (".", "__MACOSX", "~$")  # the last is Excel's lock
_NOT_DATA = re.compile(
    r"(readme|license|licence|notice)($|\.(?!jsonl|[ct]sv|parquet|xlsx))|dataset_(infos?|dict)\.|requirements\.txt",
    re.IGNORECASE,
)
_MARKS = {  # a folder with one of these was written by a run, or holds a model or a saved data set
    *(
        "recipe.yaml",
        ".snugpack.lock",
        "snugpack.json",
        "trainer_state.json",
        "adapter_config.json",
        "model_index.json",
    ),
    *("tokenizer_config.json", "generation_config.json", "model.safetensors", "wandb-metadata.json", "state.json"),
}
_OF_A_RUN = re.compile(
    r"(.*config|tokenizer|vocab|merges|added_tokens|special_tokens_map|trainer_state|snugpack|(.*_)?results|.*\.index)"
    r"\.(json|txt)"
)


def folder_files(folder: str, split: str) -> list[str]:
    """In order of name. A notice names what is left out."""
    visible, outputs = _walk(folder)
    files = _data_files(folder, visible)
    if not files:
        saved = f" Name a folder inside it, such as {os.path.join(folder, outputs[0])}." if outputs else ""
        raise SnugpackError(f"{folder} holds no data file that ends in one of {ENDINGS}.{saved}")
    files = choose(files, split, folder)
    _tell_unread(folder, files, [*visible, *(f"{output}/" for output in outputs)])
    _tell_doubtful(folder, files)
    return [os.path.join(folder, file) for file in files]


def glob_matches(pattern: str, split: str) -> list[str]:
    """Files and folders. If nothing matches, brackets are taken to be part of a name, as in ``[v2] rows/*.csv``."""
    found = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    fixed = len(Path(os.path.dirname(re.split(r"[*?[]", pattern)[0])).parts)
    is_output = cache(_is_output)
    visible = [
        path
        for path in sorted(found)
        if _is_visible(os.path.basename(path))
        and not ("**" in pattern and os.path.isdir(path))  # its files match too
        and not any(is_output(str(parent)) for parent in Path(path).parents if len(parent.parts) > fixed)
    ]
    folders = [path for path in visible if os.path.isdir(path) and not is_output(path)]
    matches = sorted([*_data_files("", [path for path in visible if not os.path.isdir(path)]), *folders])
    if not matches:
        raise SnugpackError(f"No file or folder is called {pattern}, and no data file matches it.")
    _tell_unread(
        pattern, matches, [path for path in found if os.path.isfile(path) and _is_visible(os.path.basename(path))]
    )
    held = [path for path in matches if is_held_out("/".join(Path(path).parts[fixed:]))]
    if split == "train" and 0 < len(held) < len(matches):
        say_once(f"{pattern} also matches {some(held)}, which will be trained on. Name the folder to leave that out.")
    return matches


def _walk(folder: str) -> tuple[list[str], list[str]]:
    """The files below a folder, and the subfolders that were not entered. Links are followed, each place once."""

    def fail(error: OSError) -> None:
        raise SnugpackError(f"Cannot read {error.filename}: {error.strerror}.")

    files: list[Path] = []
    outputs, visited = [], set()
    above = {str(parent) for parent in Path(folder).resolve().parents}
    for parent, children, names in os.walk(folder, onerror=fail, followlinks=True):
        place, real = Path(parent).relative_to(folder), os.path.realpath(parent)
        children[:] = sorted(filter(_is_visible, children))
        if real in visited or real in above:
            children.clear()
        elif place.parts and _is_output(parent):
            outputs.append(place.as_posix())
            children.clear()
        else:
            files += [place / name for name in names if _is_visible(name)]
        visited.add(real)
    return [file.as_posix() for file in sorted(files)], outputs


def _is_visible(name: str) -> bool:
    return not name.startswith(_HIDDEN) and not _NOT_DATA.match(name)


def _is_output(folder: str) -> bool:
    marked = any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS)
    return marked or os.path.basename(folder) == "wandb" or Path(folder).resolve() == cache_folder().resolve()


def _data_files(folder: str, names: Sequence[str]) -> list[str]:
    """Without a model's files, and without packs that stand beside the data they were made from."""
    from snugpack.data.files.packs import is_packs

    paths = {name: os.path.join(folder, name) for name in names if kind_of(name)}
    files = [
        name
        for name, path in paths.items()
        if not (_OF_A_RUN.fullmatch(os.path.basename(path)) and _is_output(os.path.dirname(path)))
    ]
    return [name for name in files if kind_of(name) != "parquet" or not is_packs(paths[name])] or files


def _tell_unread(whole: str, read: Sequence[str], present: Sequence[str]) -> None:
    """Pictures are not among them, since rows may name them."""
    others = (name for name in set(present) - set(read) if not PICTURE_ENDING.search(name))
    unread = sorted(others, key=lambda name: (not kind_of(name), name))
    if unread:
        say_once(f"{whole}: reading {some(read)}, and not {some(unread)}.")


def _tell_doubtful(folder: str, files: Sequence[str]) -> None:
    notes = [file for file in files if kind_of(file) == "text"]
    if 0 < len(notes) < len(files):
        say_once(f"{folder}: plain text is read too, from {some(notes)}. A glob, such as *.jsonl, leaves it out.")
    stems = [file.lower().rpartition(suffixes(file)[0])[0] for file in files]
    counts = Counter(stems)
    twins = [file for file, stem in zip(files, stems, strict=True) if counts[stem] > 1]
    if twins:
        say_once(f"{folder}: {some(twins)} are all read, though they may be the same data in several formats.")

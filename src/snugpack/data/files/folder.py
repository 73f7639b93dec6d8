"""The data files in a folder, or among those that a glob matches."""

import glob
import os
import re
from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path

from snugpack.data.files.meant import meant_files
from snugpack.data.files.parse import ENDINGS, PICTURE_ENDING, kind_of
from snugpack.data.files.splits import is_split, some
from snugpack.errors import SnugpackError
from snugpack.files import cache_folder
from snugpack.notices import say_once
from snugpack.settings.data import Data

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


def folder_files(folder: str, split: str, data: Data, held: Container[str] = ()) -> list[str]:
    """In order of name. A notice names what is left out. ``held`` are the files that ``data.eval`` names."""
    visible, outputs = _walk(folder)
    others = [name for name in visible if os.path.join(folder, name) not in held] or visible
    files = _data_files(folder, others) or _data_files(folder, visible)
    if not files:
        saved = f" Name a folder inside it, such as {os.path.join(folder, outputs[0])}." if outputs else ""
        raise SnugpackError(f"{folder} holds no data file that ends in one of {ENDINGS}.{saved}")
    files = meant_files(folder, files, split, folder, data)
    _tell_unread(folder, files, [*others, *(f"{output}/" for output in outputs)])
    return [os.path.join(folder, file) for file in files]


def glob_files(pattern: str, split: str, data: Data, held: Container[str] = ()) -> list[str]:
    """Return the files and folders that a glob is meant to match. One that matches only held-out files means those."""
    matches = glob_matches(pattern)
    matches = [path for path in matches if path not in held] or matches
    start = os.path.dirname(re.split(r"[*?[]", pattern)[0])
    names = {Path(os.path.relpath(path, start or ".")).as_posix(): path for path in matches}
    meant = [names[name] for name in meant_files(start, list(names), split, pattern, data, named=True)]
    _tell_unread(pattern, meant, matches)
    return meant


def glob_matches(pattern: str) -> list[str]:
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
    """Other splits go without saying, and so do pictures, which rows may name."""
    others = (name for name in set(present) - set(read) if not PICTURE_ENDING.search(name) and not is_split(name))
    unread = sorted(others, key=lambda name: (not kind_of(name), name))
    if unread:
        say_once(f"{whole}: reading {some(read)}, and not {some(unread)}.")

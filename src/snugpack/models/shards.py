"""Write a model's weights a shard at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from snugpack.models.base_weights import Piece
from snugpack.models.source import weight_files

LARGEST_SHARD = 2_000_000_000  # bytes, unless one tensor is larger
_TRAINED, _CARRIED = "model-trained.safetensors", "model-carried.safetensors"
_METADATA = {"format": "pt"}

Cast = Callable[[Piece, str, Tensor], Tensor]


def by_file(pieces: Iterable[Piece]) -> dict[Path, list[Piece]]:
    files = defaultdict(list)
    for piece in pieces:
        files[piece.file].append(piece)
    return dict(sorted(files.items()))


def write_model(folder: Path, pieces: Iterable[Piece], cast: Cast, item_size: int) -> None:
    """Shards are the base's, split where they would pass the limit at ``item_size`` bytes a value."""
    shards = [shard for own in by_file(pieces).values() for shard in split(own, item_size)]
    if len(shards) == 1:
        write_shard(folder / SAFE_WEIGHTS_NAME, shards[0], cast)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        places |= dict.fromkeys(write_shard(folder / file, shard, cast), file)
    write_index(folder / SAFE_WEIGHTS_INDEX_NAME, places)


def split(pieces: list[Piece], item_size: int) -> list[list[Piece]]:
    """The largest come first, so that little else is held while one of those is made."""
    shards: list[list[Piece]] = []
    room = 0
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        if not shards or piece.size * item_size > room:
            shards.append([])
            room = LARGEST_SHARD
        shards[-1].append(piece)
        room -= piece.size * item_size
    return shards


def write_shard(path: Path, pieces: list[Piece], cast: Cast) -> list[str]:
    """Return the names of its tensors."""
    tensors: dict[str, Tensor] = {}
    for piece in pieces:
        made = piece.make()
        tensors |= {name: cast(piece, name, made.pop(name)).contiguous() for name in list(made)}
    save_file(_apart(tensors), path, metadata=_METADATA)
    return list(tensors)


def write_index(path: Path, places: dict[str, str], folder: Path | None = None) -> None:
    """``places`` has each tensor's file, from ``folder`` or else from the index's own."""
    size = sum(((folder or path.parent) / file).stat().st_size for file in set(places.values()))
    path.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2, sort_keys=True))


def add_tensors(folder: Path, sources: dict[str, Path]) -> None:
    """Copy tensors into a saved model. Beside a large one they get a shard, so that it is not written twice."""
    saved, tensors = weight_files(folder), {}
    for name in sources.keys() - saved.keys():
        with safe_open(sources[name], "pt") as stored:
            tensors[name] = stored.get_tensor(name)
    if not tensors or not saved:
        return
    single, places = folder / SAFE_WEIGHTS_NAME, {name: path.name for name, path in saved.items()}
    if single.exists() and single.stat().st_size <= LARGEST_SHARD:
        save_file(load_file(single) | tensors, folder / _CARRIED, metadata=_METADATA)
        (folder / _CARRIED).replace(single)
        return
    save_file(tensors, folder / _CARRIED, metadata=_METADATA)
    if single.exists():  # it would be read in place of the index
        single.replace(folder / _TRAINED)
        places = dict.fromkeys(places, _TRAINED)
    write_index(folder / SAFE_WEIGHTS_INDEX_NAME, places | dict.fromkeys(tensors, _CARRIED))


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two names for the same memory, as tied weights may be."""
    starts = set()
    for name, tensor in tensors.items():
        if tensor.data_ptr() in starts:
            tensors[name] = tensor.clone()
        starts.add(tensor.data_ptr())
    return tensors

"""The word that textual inversion learns: its vectors, and where they start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from snugpack.diffusion.prompts import Prompts
from snugpack.diffusion.tensor_file import AN_EMBEDDING, EMBEDDING, TensorFile
from snugpack.errors import SnugpackError
from snugpack.settings.diffusion import Diffusion


class NewWord(nn.Module):
    """A frozen token table, and trained vectors for the ids -1, -2, and so on."""

    def __init__(self, table: nn.Embedding, start: Tensor) -> None:
        super().__init__()
        self.table = table
        self.vectors = nn.Parameter(start.float().clone())

    def forward(self, ids: Tensor) -> Tensor:
        known = self.table(ids.clamp(min=0))
        new = nn.functional.embedding((-1 - ids).clamp(min=0), self.vectors)
        return torch.where(ids[..., None] < 0, new.to(known.dtype), known)


def with_stored_vectors(settings: Diffusion) -> Diffusion:
    """An embedding that goes on keeps its number of vectors."""
    if not settings.embedding:
        return settings
    count = len(_read(settings.embedding)[0])
    if settings.vectors not in (1, count) or not 1 <= count <= 75:
        raise SnugpackError(
            f"diffusion.embedding={settings.embedding} has {count} vector(s), which it keeps, but "
            f"diffusion.vectors={settings.vectors}. Set that key to {count}, if that is 1 to 75."
        )
    return replace(settings, vectors=count)


def add_word(encoders: Sequence[Any], settings: Diffusion, prompts: Prompts) -> None:
    tables = [encoder.get_input_embeddings() for encoder in encoders]
    if settings.embedding:
        starts = _read(settings.embedding)
        if [start.shape for start in starts] != [(settings.vectors, table.embedding_dim) for table in tables]:
            raise SnugpackError(
                f"diffusion.embedding={settings.embedding} was trained on a model of another family: its vectors are "
                f"{[start.shape[-1] for start in starts]} wide, not {[table.embedding_dim for table in tables]}. "
                "Set model.name to the checkpoint that it was trained on."
            )
    else:
        starts = []
        for table, words in zip(tables, prompts.words(settings.init_text), strict=True):
            if min(words) < 0:
                raise SnugpackError("diffusion.init_text must hold words the model knows, not diffusion.token.")
            starts.append(table.weight.detach()[[words[vector % len(words)] for vector in range(settings.vectors)]])
    for encoder, table, start in zip(encoders, tables, starts, strict=True):
        encoder.set_input_embeddings(NewWord(table, start))


def _read(name: str) -> list[Tensor]:
    """Return for each text encoder [vectors, width]. A lone tensor has the word's name, or kohya's ``emb_params``."""
    file = TensorFile.open("diffusion.embedding", name, EMBEDDING)
    if file.kind != AN_EMBEDDING:
        raise SnugpackError(f"{file.named} is {file.kind}. Name an embedding.")
    keys = ["clip_l", "clip_g"] if len(file.shapes) == 2 else file.shapes
    return [torch.atleast_2d(tensor) for tensor in file.read(keys).values()]

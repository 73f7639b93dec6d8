"""Captions into token ids, with the word that textual inversion learns."""

from collections.abc import Sequence
from typing import Any

from snugpack.errors import SnugpackError

Ids = tuple[tuple[int, ...], ...]
"""For each text encoder, a row of chunks, each as long as its context. The new word's vectors are -1, -2, and so on."""


class Prompts:
    """Tokenises for all of a model's text encoders.

    The new word gets negative ids because CLIP looks for the end of a text at its highest id: a token added to the
    vocabulary would move SDXL's pooled embedding to the wrong place.
    """

    def __init__(self, tokenizers: Sequence[Any], token: str | None, vectors: int, room: int | None = None) -> None:
        self._tokenizers, self._token = tokenizers, token
        # The tokens that an encoder reads at once, between the two that mark their ends, and those of a whole caption.
        self.chunk: int = min(tokenizer.model_max_length for tokenizer in tokenizers) - 2
        self.room = room or self.chunk
        self._vectors = [-1 - vector for vector in range(vectors)]
        for tokenizer in tokenizers if token else ():
            if token in tokenizer.get_vocab():
                raise SnugpackError(f"diffusion.token={token} is already in the vocabulary. Try '<{token}>'.")
            tokenizer.add_tokens([token])
            if vectors > 1 and (spelt := tokenizer.tokenize(token)) != [token]:
                raise SnugpackError(
                    f"diffusers would use only the first vector of diffusion.token={token}. Spell it {''.join(spelt)}."
                )

    def chunks_for(self, tokens: int) -> int:
        return max(1, -(-tokens // self.chunk))

    def length(self, text: str) -> int:
        return max(map(len, self.words(text)))

    def words(self, text: str) -> list[list[int]]:
        """Return for each encoder the ids of the text alone."""
        rows = []
        for tokenizer in self._tokenizers:
            new = tokenizer.convert_tokens_to_ids(self._token) if self._token else None
            ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            rows.append([each for one in ids for each in (self._vectors if one == new else [one])])
        return rows

    def has_token(self, text: str) -> bool:
        return -1 in self.words(text)[0]

    def ids(self, text: str, room: int | None = None) -> Ids:
        """What does not fit is cut off, as diffusers does.

        Every text gets all the chunks of ``room``, so that none depends on the others in its pass.
        """
        room, rows = self.room if room is None else room, []
        for tokenizer, words in zip(self._tokenizers, self.words(text), strict=True):
            row: list[int] = []
            for start in range(0, self.chunks_for(room) * self.chunk, self.chunk):
                part = words[:room][start : start + self.chunk]
                row += [tokenizer.bos_token_id, *part, tokenizer.eos_token_id]
                row += [tokenizer.pad_token_id] * (self.chunk - len(part))
            rows.append(tuple(row))
        return tuple(rows)

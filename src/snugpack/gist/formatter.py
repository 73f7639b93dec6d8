"""Where gists go, and who sees what.

In ``hd``, with ``S`` and ``V`` for the gists of a slot and of its values::

    tokens    Book . "s3": "Seats { 4 V , 1 V }" S | USER: two { "s3": " s3.1 " }
    sees      ordinary causal text                 | S and what follows it; while s3 is open, both V too
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import Documentation
from snugpack.gist.scheme import Scheme
from snugpack.gist.window import Spelling, Window
from snugpack.plan.sample import IGNORE, Ints, TokenPath, View

_BATCH = 1024
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class Prefix:
    """A documentation's tokens, up to its last gist.

    Later tokens see only the positions ``kept``. One that has an owner is seen only while that slot is open.
    """

    tokens: Ints
    kept: Ints
    owners: tuple[str | None, ...]
    slots: tuple[str, ...]
    text_tokens: int

    def hidden(self, slot: str | None) -> Ints:
        hide = np.ones(len(self.tokens), dtype=bool)
        hide[self.kept] = [owner not in (None, slot) for owner in self.owners]
        return np.flatnonzero(hide)


class Formatter:
    """Turns text into tokens and paths for one tokenizer and one scheme."""

    def __init__(self, tokenizer: Any, scheme: Scheme) -> None:
        if tokenizer.eos_token_id is None:
            raise SnugpackError("The tokenizer has no end token, so an answer could never end. Use a decoder's.")
        self.tokenizer = tokenizer
        self.scheme = scheme
        self.spelling = Spelling(tokenizer)
        self.end: int = tokenizer.eos_token_id

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        """Text that spells a gist or any other special token stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        for text in texts:
            if not text.isascii() and (half := _SURROGATE.search(text)):
                raise SnugpackError(f"This text holds half of a surrogate pair: {text[: half.end()][-60:]!a}")
        return [
            np.array(ids, dtype=np.int64)
            for start in range(0, len(texts), _BATCH)
            for ids in self.tokenizer(list(texts[start : start + _BATCH]), verbose=False, **options)["input_ids"]
        ]

    def dialogues(self, texts: Sequence[str]) -> list[Ints]:
        return self.encode([f"\n{text}\n" for text in texts])

    def answers(self, texts: Sequence[str]) -> list[Ints]:
        return [np.append(tokens, self.end) for tokens in self.encode(texts)]

    def prefixes(self, documentations: Sequence[Documentation]) -> list[Prefix]:
        distinct = dict.fromkeys(documentations)
        texts = list({piece.text for documentation in distinct for piece in documentation.pieces()})
        encoded = {text: ids.tolist() for text, ids in zip(texts, self.encode(texts), strict=True)}
        made = {documentation: self._prefix(documentation, encoded) for documentation in distinct}
        return [made[documentation] for documentation in documentations]

    def _prefix(self, documentation: Documentation, encoded: dict[str, list[int]]) -> Prefix:
        scheme, start = self.scheme, self.tokenizer.bos_token_id
        tokens = [] if start is None else [start]
        owners: dict[int, str | None] = {}
        text_tokens = 0
        for piece in documentation.pieces():
            tokens += encoded[piece.text]
            text_tokens += len(encoded[piece.text])
            if piece.gist == "slot" and scheme.mode in ("slots", "hd"):
                owners[len(tokens)] = None
                tokens.append(scheme.slot_gist)
            elif piece.gist == "value" and scheme.mode == "hd":
                owners[len(tokens)] = piece.slot
                tokens.append(scheme.value_gist)
        if scheme.mode == "off":
            owners = dict.fromkeys(range(len(tokens)))
        elif scheme.mode in ("gist", "blind"):
            k = scheme.k or len(documentation.slots)
            if scheme.mode == "gist":
                owners = dict.fromkeys(range(len(tokens), len(tokens) + k))
            tokens += [scheme.slot_gist] * k
        return Prefix(
            np.array(tokens, dtype=np.int64),
            np.array(list(owners), dtype=np.int64),
            tuple(owners.values()),
            tuple(slot.id for slot in documentation.slots),
            text_tokens,
        )

    def path(self, prefix: Prefix, given: Ints, written: Ints) -> TokenPath:
        """The documentation, then ``given`` tokens, then supervised ones, which are read through the window."""
        tokens = np.concatenate([prefix.tokens, given, written])
        first = len(tokens) - len(written)
        labels = np.concatenate([np.full(first, IGNORE), written])
        if self.scheme.mode == "off":
            return TokenPath(tokens, labels)
        views = [View(len(prefix.tokens), prefix.hidden(None))]
        if any(owner is not None for owner in prefix.owners):
            window, showing = Window(prefix.slots), None
            for position, token in enumerate(written.tolist(), first):
                slot = window.read(self.spelling[token])
                if (slot := slot if slot in prefix.owners else None) != showing:
                    views.append(View(position, prefix.hidden(slot)))
                    showing = slot
        return TokenPath(tokens, labels, tuple(views))

    def rewrite(self, prefix: Prefix, text: Ints) -> TokenPath:
        """The path that reconstructs a documentation's ``text``. It branches off after the last gist."""
        return self.path(prefix, np.array([self.scheme.separator]), text)

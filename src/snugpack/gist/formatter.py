"""Where gists go, and who sees what.

In ``hd``, with ``S`` and ``V`` for the gists of a slot and of its values::

    tokens    Book . "s3": "Seats { 4 V , 1 V }" S | USER: two { "s3": " s3.1 " }
    sees      ordinary causal text                 | S and what follows it; while s3 is open, both V too

With names kept, several tools can be on offer. Each is read as if it came first, and the dialogue follows the longest::

    tokens     <s> book . . S | move . S | USER: two
    positions  0   1    2 3 4 | 1    2 3 | 5     6

There a slot's own gist, like those of its values, is seen only while the slot is open.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import Documentation, Piece
from snugpack.gist.scheme import Scheme
from snugpack.gist.window import Owners, Spelling, visible, window_for
from snugpack.plan.sample import IGNORE, POSITION, Ints, TokenPath, View

_BATCH = 1024
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class Prefix:
    """A documentation's tokens, up to its last gist.

    Later tokens see only the positions ``kept``. One that has an owner is seen only while that slot is open.
    """

    tokens: Ints
    kept: Ints
    owners: Owners
    slots: tuple[str, ...]
    text_tokens: int
    tools: Owners = ()  # with names, the tool of each kept token. The start token has none
    parts: tuple["Prefix", ...] = ()  # if several tools are on offer

    @property
    def position(self) -> int:
        """Of the next token."""
        return max(len(part.tokens) for part in self.parts or (self,))

    def hidden(self, slot: str | None, tool: str | None = None) -> Ints:
        hide = np.ones(len(self.tokens), dtype=bool)
        hide[self.kept] = np.logical_not(visible(self.owners, self.tools, slot, tool))
        return np.flatnonzero(hide)


def offer(prefixes: Sequence[Prefix]) -> Prefix:
    """Several tools end to end, behind one start token. They are sorted, so that samples share them in any order."""
    if len(prefixes) == 1:
        return prefixes[0]
    first, *rest = parts = sorted(prefixes, key=lambda prefix: str(prefix.tools[-1]))
    shared = first.tools.count(None)
    shifts = np.cumsum([len(part.tokens) - shared for part in parts[:-1]])
    return Prefix(
        np.concatenate([first.tokens, *(part.tokens[shared:] for part in rest)]),
        np.concatenate([first.kept, *(part.kept[shared:] + shift for part, shift in zip(rest, shifts, strict=True))]),
        first.owners + tuple(owner for part in rest for owner in part.owners[shared:]),
        tuple(dict.fromkeys(slot for part in parts for slot in part.slots)),
        sum(part.text_tokens for part in parts),
        first.tools + tuple(tool for part in rest for tool in part.tools[shared:]),
        tuple(parts),
    )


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
        return [np.array(ids, dtype=np.int64) for batch in self._batches(texts) for ids in batch["input_ids"]]

    def _batches(self, texts: Sequence[str], **more: bool) -> Iterator[Any]:
        """Text that spells a gist or any other special token stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        for text in texts:
            if not text.isascii() and (half := _SURROGATE.search(text)):
                raise SnugpackError(f"This text holds half of a surrogate pair: {text[: half.end()][-60:]!a}")
        for start in range(0, len(texts), _BATCH):
            yield self.tokenizer(list(texts[start : start + _BATCH]), verbose=False, **options, **more)

    def unwritable(self, words: Sequence[str]) -> str | None:
        """Return the first word that spells a special token, or has a character that the tokenizer lacks."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        for word, ids in zip(words, self.encode(words), strict=True):
            is_unknown = self.tokenizer.unk_token_id in ids.tolist()
            if is_unknown or any(token in word for token in special):
                return word
        return None

    def dialogues(self, texts: Sequence[str]) -> list[Ints]:
        return self.encode([f"\n{text}\n" for text in texts])

    def answers(self, texts: Sequence[str]) -> list[Ints]:
        return [np.append(tokens, self.end) for tokens in self.encode(texts)]

    def prefixes(self, documentations: Sequence[Documentation]) -> list[Prefix]:
        deleting = self.scheme.keep_names and self.scheme.mode == "blind"
        pieces = {
            one: list((one.without_descriptions() if deleting else one).pieces())
            for one in dict.fromkeys(documentations)
        }
        encoded = self._encode_pieces(list({piece for some in pieces.values() for piece in some}))
        made = {one: self._prefix(one, [(piece, *encoded[piece]) for piece in some]) for one, some in pieces.items()}
        return [made[documentation] for documentation in documentations]

    def _encode_pieces(self, pieces: list[Piece]) -> dict[Piece, tuple[list[int], dict[int, str | None]]]:
        """Each piece's tokens, and the owners of those that spell a name."""
        found: list[tuple[list[int], Any]] = []
        for batch in self._batches([piece.text for piece in pieces], return_offsets_mapping=self.scheme.keep_names):
            found += zip(batch["input_ids"], batch.get("offset_mapping") or repeat(()), strict=False)
        return {
            piece: (ids, {n: name.slot for name in piece.names for n in _overlapping(offsets, name.start, name.end)})
            for piece, (ids, offsets) in zip(pieces, found, strict=True)
        }

    def _prefix(
        self, documentation: Documentation, pieces: list[tuple[Piece, list[int], dict[int, str | None]]]
    ) -> Prefix:
        scheme, start = self.scheme, self.tokenizer.bos_token_id
        mode = "hd" if scheme.keep_names and scheme.mode == "blind" else scheme.mode
        tokens = [] if start is None else [start]
        first = len(tokens)
        # Models lean on their first token, and all the tools on offer can share it.
        owners: dict[int, str | None] = dict.fromkeys(range(first * scheme.keep_names))
        for piece, ids, names in pieces:
            owners |= {len(tokens) + n: slot for n, slot in names.items() if slot is None or mode == "hd"}
            tokens += ids
            if piece.gist == "slot" and mode in ("slots", "hd"):
                # Seen alone, a gist need not be looked up by its name, which a small model is slow to learn.
                owners[len(tokens)] = piece.slot if scheme.keep_names and scheme.mode == "hd" else None
                tokens.append(scheme.slot_gist)
            elif piece.gist == "value" and mode == "hd":
                owners[len(tokens)] = piece.slot
                tokens.append(scheme.value_gist)
        if mode == "off":
            owners = dict.fromkeys(range(len(tokens)))
        elif mode in ("gist", "blind"):
            k = scheme.k or len(documentation.slots) + scheme.keep_names
            if mode == "gist":
                owners |= dict.fromkeys(range(len(tokens), len(tokens) + k))
            tokens += [scheme.slot_gist] * k
        return Prefix(
            np.array(tokens, dtype=np.int64),
            np.array(list(owners), dtype=np.int64),
            tuple(owners.values()),
            tuple(slot.id for slot in documentation.slots),
            sum(len(ids) for _, ids, _ in pieces),
            tuple(documentation.name if place >= first else None for place in owners if scheme.keep_names),
        )

    def path(self, prefix: Prefix, given: Ints, written: Ints) -> TokenPath:
        """The documentation, then ``given`` tokens, then supervised ones, which are read through the window."""
        tokens = np.concatenate([prefix.tokens, given, written])
        first = len(tokens) - len(written)
        labels = np.concatenate([np.full(first, IGNORE), written])
        if self.scheme.mode == "off" and not prefix.parts:
            return TokenPath(tokens, labels)
        views, columns = _apart(prefix, len(tokens)) if prefix.parts else ([], {})
        views.append(View(len(prefix.tokens), prefix.hidden(None)))
        if prefix.parts or any(owner is not None for owner in prefix.owners):
            window, owning = window_for(prefix.slots, prefix.tools), set(prefix.owners)
            showing: tuple[str | None, str | None] = None, None
            for position, token in enumerate(written.tolist(), first):
                slot = window.read(self.spelling[token])
                now = (slot if slot in owning else None, window.tool if prefix.parts else None)
                if now != showing:
                    views.append(View(position, prefix.hidden(*now)))
                    showing = now
        return TokenPath(tokens, labels, tuple(views), columns)

    def rewrites(self, documentations: Sequence[Documentation]) -> list[tuple[Ints, Ints]]:
        """What is given and what is written to reconstruct each, on a path that branches off after the last gist."""
        pairs = [documentation.reconstruction() for documentation in documentations]
        given, written = self.encode([cue for cue, _ in pairs]), self.answers([text for _, text in pairs])
        return [(np.append(self.scheme.separator, cue), text) for cue, text in zip(given, written, strict=True)]


def _overlapping(offsets: Sequence[tuple[int, int]], start: int, end: int) -> range:
    """The tokens that hold any of these characters."""
    return range(bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))


def _apart(prefix: Prefix, length: int) -> tuple[list[View], dict[str, Ints]]:
    """The views and positions under which each tool on offer is read alone."""
    shared = prefix.tools.count(None)
    positions = [np.arange(shared), *(np.arange(shared, len(part.tokens)) for part in prefix.parts)]
    starts = np.cumsum([len(some) for some in positions])[1:-1].tolist()
    positions.append(prefix.position + np.arange(length - len(prefix.tokens)))
    return [View(start, np.arange(shared, start)) for start in starts], {POSITION: np.concatenate(positions)}

"""Text into token ids: at the start of a sample, or straight after other text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer

from snugpack.errors import SnugpackError
from snugpack.settings.data import Data

LONG = 1 << 18
"""Characters that are tokenised at once. A tokenizer needs some 200 bytes of memory for each."""

_BEFORE_WORD = re.compile(r"(?<=\S) (?=\S)")
_IDS_ONLY = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
_NEAR = 32  # tokens on each side of a boundary that are decoded to check it
_PRIVATE = 0x10F000  # the first of the private characters that stand in for the start of a special token


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class TextEncoder:
    def __init__(self, stock: Any, data: Data) -> None:
        self.stock, self._data = stock, data
        added = {token.content for token in stock.added_tokens_decoder.values() if token.special}
        self.specials = added | set(stock.all_special_tokens)
        self._hidden = {first: chr(_PRIVATE + n) for n, first in enumerate(sorted({t[0] for t in self.specials}))}
        self._unknown = None if stock.unk_token_id in (stock.bos_token_id, stock.eos_token_id) else stock.unk_token_id
        self._has_hidden = re.compile(f"[{chr(_PRIVATE)}-{chr(_PRIVATE + len(self._hidden))}]").search

    def batch(self, texts: list[str]) -> dict[str, list[int]]:
        """One call, which uses every core."""
        return dict(zip(texts, self._stock_ids(texts), strict=True))

    def opening(self, text: str) -> list[int]:
        """What the stock tokenizer gives, without the tokens that it adds."""
        if len(text) > LONG and (ids := self._too_long(text)):
            return ids
        return self._stock_ids([text])[0] if text.isascii() or not self._has_hidden(text) else self._escaped_ids(text)

    def following(self, text: str) -> list[int]:
        """Without the space that SentencePiece and its like put before a text."""
        if self._bare is None:
            return self.opening(text)
        return [token for piece in _pieces(text) for token in self._escaped_ids(piece, opening=False)]

    def apart(self, before: list[int], text: str, joined: list[int]) -> list[int]:
        """The tokens of ``text`` after ``before``, where one of the ``joined`` ones spans the boundary.

        That cannot happen at inference, where the prompt is tokenised alone.
        """
        ids = self.following(text)
        same = next((n for n, (a, b) in enumerate(zip(before, joined, strict=False)) if a != b), len(joined))
        start = max(0, same - _NEAR)
        ours, theirs = (self.stock.decode(own[start : len(before) + _NEAR]) for own in (before + ids, joined))
        size = min(len(ours), len(theirs)) - _NEAR // 4 * (len(ids) > _NEAR)  # the cut may fall inside a character
        if ours[:size] != theirs[:size]:
            raise SnugpackError(
                "the tokenizer cannot write the answer straight after the prompt's last token. "
                "End the prompt with a whole word, and start the answer with a space or a line break."
            )
        return ids

    def lacks_characters(self, ids: list[int], text: str) -> bool:
        return self._unknown is not None and self._unknown in ids and self.stock.unk_token not in text

    def refuse_unknown(self, ids: list[int], answer: str) -> None:
        if self.lacks_characters(ids, answer):
            raise SnugpackError(
                f"the answer has characters that the tokenizer lacks, so the model would learn {self.stock.unk_token}."
            )

    def escaped(self, text: str, specials: re.Pattern[str]) -> str:
        """Disguise these special tokens, so that they are tokenised as the characters that they are spelt with."""
        return specials.sub(lambda match: self._hidden[match[0][0]] + match[0][1:], text)

    def refuse_early(self, tokens: int) -> None:
        """For a sample that has these many tokens, and much more still to be tokenised."""
        data = self._data
        if data.too_long == "error" and data.max_length and tokens > data.max_length:
            raise SnugpackError(
                f"more than {tokens:,} tokens, over data.max_length={data.max_length}. "
                "Raise it, or set data.too_long=truncate, drop or split."
            )

    def _too_long(self, text: str) -> list[int]:
        """The ids of a text that will be cut anyway, a piece at a time. Nothing, if it fits."""
        ids: list[int] = []
        for piece in _pieces(text) if self._data.max_length else ():
            self.refuse_early(len(ids))
            ids += self.following(piece) if ids else self.opening(piece)
        return ids if len(ids) > (self._data.max_length or 0) + len(text) // LONG * 8 else []

    def _escaped_ids(self, text: str, *, opening: bool = True) -> list[int]:
        """Cut at real special tokens, so that the stretches with disguised ones can be read without any."""
        edges = sorted({0, len(text), *(edge for match in self._special.finditer(text) for edge in match.span())})
        ids: list[int] = []
        done = 0
        for start, end in pairwise(edges):
            stretch = self._restored(text[start:end])
            if stretch != text[start:end] or (not start and not opening and stretch not in self.specials):
                ids += self._stock_ids([text[done:start]])[0] + self._spelt_ids(stretch, opening and not start)
                done = end
        return ids + self._stock_ids([text[done:]])[0]

    def _restored(self, text: str) -> str:
        return self._disguised.sub(lambda match: self._originals[match[0]], text) if self._has_hidden(text) else text

    def _spelt_ids(self, text: str, opening: bool) -> list[int]:
        if opening or self._bare is None:
            return self.stock(text, split_special_tokens=True, **_IDS_ONLY)["input_ids"]
        return self._bare.encode(text, add_special_tokens=False).ids

    def _stock_ids(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.stock(texts, **_IDS_ONLY)["input_ids"]
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _backend(self) -> Tokenizer | None:
        """Quicker than the stock call, which also finds offsets. It is a copy, since that call changes settings."""
        if not self.stock.is_fast:
            return None
        backend = Tokenizer.from_str(self.stock.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return any_of(self.specials)

    @cached_property
    def _originals(self) -> dict[str, str]:
        return {self._hidden[token[0]] + token[1:]: token for token in self.specials}

    @cached_property
    def _disguised(self) -> re.Pattern[str]:
        return any_of(self._originals)

    @cached_property
    def _bare(self) -> Tokenizer | None:
        """A copy of the tokenizer that adds no space and reads no special tokens, if the stock one adds a space."""
        if self._backend is None:
            return None
        rules = json.loads(self._backend.to_str())
        steps = {name: _without_prefix(rules[name]) for name in ("normalizer", "pre_tokenizer")}
        if steps.items() <= rules.items():
            return None
        bare = Tokenizer.from_str(json.dumps(rules | steps))
        bare.encode_special_tokens = True
        return bare


def _pieces(text: str) -> Iterator[str]:
    """Cut before a word where there is one, since tokens do not span that place."""
    start = 0
    while len(text) - start > LONG:
        space = _BEFORE_WORD.search(text, start + LONG // 2, start + LONG)
        end = space.start() if space else start + LONG
        yield text[start:end]
        start = end
    yield text[start:]


def _without_prefix(step: Any) -> Any:
    if isinstance(step, list):
        return [kept for item in step if (kept := _without_prefix(item)) is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return None
    changes = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {name: changes[name] if name in changes else _without_prefix(value) for name, value in step.items()}

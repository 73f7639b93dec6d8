"""Examples into tokens and labels."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from snugpack.data.chat.template import DEFAULT_TEMPLATE, Rendered, Template
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.errors import SnugpackError
from snugpack.plan.sample import IGNORE, TokenPath


class ExampleTokenizer:
    """``stock`` may be ``None`` for data that is already tokenised."""

    def __init__(self, stock: Any, vocabulary: int) -> None:
        self.stock, self.vocabulary = stock, vocabulary
        self._ready: dict[str, list[int]] = {}

    @property
    def tokenizer(self) -> Any:
        if self.stock is None or self.stock.eos_token_id is None:
            raise SnugpackError("text needs a tokenizer with an end token, and the model has none.")
        return self.stock

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    def fingerprint(self) -> str:
        tokenizer = self.stock
        if tokenizer is None:
            return str(self.vocabulary)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        facts = (
            self.vocabulary,
            type(tokenizer).__name__,
            rules,
            tokenizer.chat_template or DEFAULT_TEMPLATE,
            tokenizer.special_tokens_map,
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def read_ahead(self, examples: Iterable[Example]) -> None:
        """Tokenise the plain text of the coming examples in one call, which uses every core."""
        plain = [example for example in examples if isinstance(example, Plain)]
        texts = list({text for e in plain for text in (e.prompt or "", (e.prompt or "") + e.completion)})
        if texts and self.stock is not None:
            self._ready = dict(zip(texts, self._call(texts)["input_ids"], strict=True))

    def paths(self, example: Example) -> list[TokenPath]:
        """The paths of one sample, or the samples of a pack."""
        if isinstance(example, Tokens):
            paths = example.paths
        elif isinstance(example, Chat):
            paths = [self._chat_path(path) for path in self.template.paths(example)]
        else:
            paths = [self._plain(example)]
        for path in paths:
            self.check_ids(path.tokens)
            if isinstance(example, Tokens):
                self.check_ids(path.labels[path.labels != IGNORE])
        return paths

    def check_ids(self, ids: np.ndarray) -> None:
        if len(ids) and (ids.min() < 0 or ids.max() >= self.vocabulary):
            worst = ids.min() if ids.min() < 0 else ids.max()
            raise SnugpackError(f"token id {worst} is outside the model's vocabulary of {self.vocabulary:,}.")

    def prompt(self, example: Plain | Chat) -> list[int]:
        """The tokens that the model reads before it answers, as in training."""
        if isinstance(example, Chat):
            return self._rendered(self.template.prompt(example))[0]
        ids = self._ids(example.prompt or "")
        return self._opening(ids, no_prompt=not ids) + ids

    def _plain(self, example: Plain) -> TokenPath:
        whole = self._ids((example.prompt or "") + example.completion)
        prompt = self._ids(example.prompt or "")
        if whole[: len(prompt)] != prompt:  # a token would span the boundary, which it cannot at inference
            whole = prompt + self._ids(example.completion)
        end = self.tokenizer.eos_token_id
        ids = self._opening(whole, no_prompt=example.prompt is not None and not prompt) + whole
        context = len(ids) - len(whole) + len(prompt)
        tokens = np.array(ids if whole[len(prompt) :][-1:] == [end] else [*ids, end], dtype=np.int32)
        labels = tokens.copy()
        labels[: 0 if example.prompt is None else context] = IGNORE
        return TokenPath(tokens, labels)

    def _opening(self, ids: list[int], *, no_prompt: bool) -> list[int]:
        """The start token, unless the text has it. An empty prompt needs some token, to predict the first from."""
        if no_prompt and not self._start:
            start = self.tokenizer.bos_token_id
            return [self.tokenizer.eos_token_id if start is None else start]
        return [] if ids[: len(self._start)] == self._start and not no_prompt else self._start

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        marked, bare = self.tokenizer("a")["input_ids"], self._call("a")["input_ids"]
        return marked[: marked.index(bare[0])]

    def _chat_path(self, path: Rendered) -> TokenPath:
        ids, offsets = self._rendered(path.text)
        tokens = np.array(ids, dtype=np.int32)
        starts, ends = np.array(offsets).T
        supervised = np.zeros(len(tokens), dtype=bool)
        for first, last in path.spans:
            supervised |= (ends > first) & (starts < last)
        return TokenPath(tokens, np.where(supervised, tokens, np.int32(IGNORE)))

    def _rendered(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokens and their places in the text. Only the template's own special tokens are read as such."""
        if not self.tokenizer.is_fast:
            raise SnugpackError("chats need a fast tokenizer (a tokenizer.json), and the model has none.")
        template = self.template
        restored = text.translate(template.restore)
        pieces = [text] if restored == text else re.split(f"({template.special.pattern})", text)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        place = 0
        for piece in filter(None, pieces):
            own = restored[place : place + len(piece)]
            encoding = self._call(own, return_offsets_mapping=True, split_special_tokens=own != piece)
            ids += encoding["input_ids"]
            offsets += [(place + start, place + end) for start, end in encoding["offset_mapping"]]
            place += len(piece)
        if self.tokenizer.chat_template == DEFAULT_TEMPLATE:  # any other writes the start token itself
            return self._start + ids, [(0, 0)] * len(self._start) + offsets
        return ids, offsets

    def _ids(self, text: str) -> list[int]:
        return self._ready[text] if text in self._ready else self._call(text)["input_ids"]

    def _call(self, text: str | Sequence[str], **options: Any) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

"""Examples into tokens and labels."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from snugpack.data.chat.endings import USUAL_ENDS
from snugpack.data.chat.template import DEFAULT_TEMPLATE
from snugpack.data.chat.tokens import ChatTokenizer
from snugpack.data.encoding import LONG, TextEncoder
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.usage import Usage
from snugpack.errors import BadFile, SnugpackError
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.settings.data import Data
from snugpack.vision.processor import PictureProcessor

_DEFAULTS = Data()
_OTHER_TEMPLATE = re.compile(r"\s*(<s>\s*)?(\[INST\]|<\|\w+\|>|<start_of_turn>)|(?s:.*)### (Response|Assistant):\s*\Z")


class ExampleTokenizer:
    """``stock`` may be ``None`` for data that is already tokenised.

    ``stops`` are the ids at which the model's generation stops, and ``processor`` reads its pictures.
    """

    def __init__(
        self,
        stock: Any,
        vocabulary: int,
        data: Data = _DEFAULTS,
        *,
        stops: Sequence[int] = (),
        processor: PictureProcessor | None = None,
    ) -> None:
        self.stock, self.vocabulary, self.processor = stock, vocabulary, processor
        self._data, self._stops = data, stops
        self.has_template = bool(getattr(stock, "chat_template", None))  # before it may be given the default one
        self._ready: dict[str, list[int]] = {}

    @property
    def tokenizer(self) -> Any:
        if self.stock is None or self.stock.eos_token_id is None:
            raise BadFile("Text needs a tokenizer with an end token, and the model has none.")
        return self.stock

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self._data)

    @cached_property
    def chats(self) -> ChatTokenizer:
        # A processor adds the start token where the template writes none, as LLaVA's does not. A tokenizer adds none,
        # but the default template that was first released relied on it.
        processed = self.processor is not None and self.processor.has_files
        start = self._start if processed or self.tokenizer.chat_template == DEFAULT_TEMPLATE else []
        return ChatTokenizer(self.encoder, self._data.template_args, self._stop_tokens, start, self.processor)

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """Taken once, since a template may be amended later."""
        tokenizer = self.stock
        if tokenizer is None:
            return str(self.vocabulary)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        facts = (
            self.vocabulary,
            type(tokenizer).__name__,
            rules,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            self._stops,
            self.processor and self.processor.fingerprint(),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def read_ahead(self, examples: Iterable[Example]) -> None:
        """Tokenise the plain text of the coming examples in one call, as much of it as is safe for memory."""
        texts, size = set(), 0
        for example in examples:
            if isinstance(example, Plain) and len(whole := (example.prompt or "") + example.completion) < LONG:
                texts |= {example.prompt or "", whole}
                size = size + len(whole)
                if size > 8 * LONG:
                    break
        if texts and self.stock is not None:
            self._ready = self.encoder.batch(list(texts))

    def paths(self, example: Example, usage: Usage | None = None) -> list[TokenPath]:
        """The paths of one sample, or the samples of a pack."""
        usage = usage or Usage()
        if isinstance(example, Tokens):
            paths = example.paths
        else:
            paths = self.chats.paths(example, usage) if isinstance(example, Chat) else [self._plain(example, usage)]
        for path in paths:
            text = path.take(path.tokens != self.processor.token_id) if self.processor and path.pictures else path
            if isinstance(example, Tokens):
                self.check_ids(np.concatenate([path.tokens, path.labels[path.labels != IGNORE]]))
            elif not self._fits_vocabulary:
                self.check_ids(text.tokens)
            usage.add(text)
        return paths

    def check_ids(self, ids: np.ndarray) -> None:
        if len(ids) and (ids.min() < 0 or ids.max() >= self.vocabulary):
            worst = int(ids.min() if ids.min() < 0 else ids.max())
            outside = f"token id {worst} is outside the model's vocabulary of {self.vocabulary:,}."
            token = getattr(self.stock, "added_tokens_decoder", {}).get(worst)
            if token:
                outside += f" It is {token.content}; resize the model's embeddings, and save it."
            raise SnugpackError(outside)

    @cached_property
    def _fits_vocabulary(self) -> bool:
        return max(self.stock.get_vocab().values()) < self.vocabulary

    def end_tokens(self, chat: bool) -> list[int]:
        """The ids that end an answer."""
        own = self.chats.end_ids if chat else [getattr(self.stock, "eos_token_id", None)]
        return [token for token in dict.fromkeys([*own, *self._stops]) if token is not None]

    def prompt(self, example: Plain | Chat) -> list[int]:
        """The tokens that the model reads before it answers, as in training."""
        if isinstance(example, Chat):
            return self.chats.prompt(example)
        ids = self._ids(example.prompt or "")
        return self._opening(ids, no_prompt=not ids) + ids

    def with_chat_default(self, data: Data) -> Data:
        """Prompts go through the model's template if it has one, since every chat program will ask that way."""
        return replace(data, chat=True) if data.chat is None and self.has_template else data

    def written_out(self, example: Example) -> Plain | None:
        """Return the plain form of a prompt and its answer, if the prompt has been through a template already."""
        if not isinstance(example, Chat):
            return None
        messages = [message for message in example.messages if message["role"] != "system"]
        prompt, *answer = (message["content"] for message in messages)
        if not (isinstance(prompt, str) and len(answer) <= 1 and all(isinstance(one, str) for one in answer)):
            return None
        if self.chats.is_templated(prompt):
            return Plain(prompt, "".join(self.chats.without_end(one) + self.chats.endings.after_text for one in answer))
        return Plain(prompt, "".join(answer)) if _OTHER_TEMPLATE.match(prompt) else None

    @cached_property
    def _stop_tokens(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder
        return [self.tokenizer.eos_token, *(added[stop].content for stop in self._stops if stop in added)]

    @cached_property
    def _own_ends(self) -> tuple[str, ...]:
        turn_ends = self.chats.endings.tokens if self.has_template else []
        return tuple(dict.fromkeys([*self._stop_tokens, *turn_ends]))

    def _without_foreign_end(self, example: Plain) -> Plain:
        """A text in another model's template ends as that model's do. Only this model's end is learnt."""
        written = example.completion.rstrip()
        if not written.endswith(">") or written.endswith(self._own_ends):
            return example
        end = next(filter(written.endswith, ("</s>", *USUAL_ENDS)), None)
        is_foreign = end is not None and _OTHER_TEMPLATE.match(example.prompt or written)
        return replace(example, completion=written.removesuffix(str(end))) if is_foreign else example

    def _plain(self, example: Plain, usage: Usage) -> TokenPath:
        if ">" in example.completion:
            example = self._without_foreign_end(example)
        text = (example.prompt or "") + example.completion
        whole, prompt = self._ids(text), self._ids(example.prompt or "")
        if whole[: len(prompt)] != prompt:
            whole = prompt + self.encoder.apart(prompt, example.completion, whole)
        if self.encoder.lacks_characters(whole, text):
            if example.prompt is not None:
                self.encoder.refuse_unknown(whole[len(prompt) :], example.completion)
            usage.remarks.add(f"characters that the tokenizer lacks, which are read as {self.stock.unk_token}")
        end = self._end
        if example.completion.rstrip().endswith(self._own_ends):  # it was saved with an end, and gets no second one
            ends = self.tokenizer.convert_tokens_to_ids(list(self._own_ends))
            last = max((place for place in range(len(prompt), len(whole)) if whole[place] in ends), default=None)
            whole, end = (whole, end) if last is None else (whole[: last + 1], whole[last])
        usage.end_tokens.add(end)
        ids = self._opening(whole, no_prompt=example.prompt is not None and not prompt) + whole
        context = len(ids) - len(whole) + len(prompt)
        tokens = np.array(ids if len(whole) > len(prompt) and whole[-1] == end else [*ids, end], dtype=np.int32)
        labels = tokens.copy()
        labels[: 0 if example.prompt is None else context] = IGNORE
        return TokenPath(tokens, labels)

    def _opening(self, ids: list[int], *, no_prompt: bool) -> list[int]:
        """The start token, unless the text has it. An empty prompt needs some token, to predict the first from."""
        if no_prompt and not self._start:
            start = self.tokenizer.bos_token_id
            return [self._end if start is None else start]
        return [] if ids[: len(self._start)] == self._start and not no_prompt else self._start

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        marked = self.tokenizer("a")["input_ids"]
        return marked[: marked.index(self.encoder.opening("a")[0])]

    @cached_property
    def _end(self) -> int:
        return self.tokenizer.eos_token_id

    def _ids(self, text: str) -> list[int]:
        return self._ready[text] if text in self._ready else self.encoder.opening(text)

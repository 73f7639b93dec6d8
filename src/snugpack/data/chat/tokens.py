"""A chat into paths of tokens, in which each answer follows the very tokens of its prompt at inference."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np

from snugpack.data.chat.amendments import NOTICES
from snugpack.data.chat.endings import USUAL_ENDS, Endings
from snugpack.data.chat.omissions import note_unread
from snugpack.data.chat.reasoning import CLOSE, OPEN, ReasoningBlock, reasoning_block, with_reasoning_apart
from snugpack.data.chat.template import ANSWERED, ASKED, QUESTION, Template
from snugpack.data.chat.turns import Turn, Turns
from snugpack.data.encoding import LONG, TextEncoder, any_of
from snugpack.data.examples import Chat, Message
from snugpack.data.usage import Usage
from snugpack.errors import SnugpackError
from snugpack.notices import say_once
from snugpack.plan.sample import IGNORE, TokenPath
from snugpack.vision.processor import PictureProcessor

_SHORT = 200  # characters in the end of a prompt whose tokens are worth keeping
_NO_PICTURES = "the chat has a picture, and the model takes none. Train a multimodal model, or remove the pictures."


class ChatTokenizer:
    """``stops`` are the tokens at which the model's generation stops, the end token first.

    ``start`` goes before each path that lacks it, and ``processor`` reads pictures.
    """

    def __init__(
        self,
        encoder: TextEncoder,
        args: Mapping[str, Any],
        stops: list[str],
        start: list[int],
        processor: PictureProcessor | None,
    ) -> None:
        self.encoder, self._start, self._processor, stock = encoder, start, processor, encoder.stock
        self.template = Template(stock, args)
        self.endings = Endings(self.template, encoder.specials, stops)
        self.end_ids: list[int] = stock.convert_tokens_to_ids(self.endings.tokens)
        named = {*stock.special_tokens_map.values(), *self.endings.tokens} & encoder.specials
        marks = {OPEN, CLOSE, self._block.opener.strip(), self._block.closer.strip()}
        # An answer may spell out reasoning and calls, but no message may open or close a turn. Other special
        # tokens, such as those that a user added, are read as they would be at inference.
        self._in_answers = any_of(named | self.template.written(encoder.specials - marks, tools=False))
        self._control = any_of(named | self.template.written(encoder.specials - marks, tools=True))
        self._ends = tuple(self.endings.tokens)
        self._tail_ids = lru_cache(64)(encoder.opening)

    def prompt(self, chat: Chat) -> list[int]:
        """What the model reads at inference, before it writes the next turn."""
        prepared = self._prepared(chat, Usage())
        text = self.template.renderer(prepared)(prepared.messages, ask=True)
        return self._started(self._expanded(text, chat.pictures))

    def paths(self, chat: Chat, usage: Usage) -> list[TokenPath]:
        """Turns share a path while each prompt goes on from the turn before, in text and in tokens.

        A tokenizer starts afresh after a special token, so only the text from the last one on is tokenised again.
        """
        encoder, paths = self.encoder, list[TokenPath]()
        text, stop, size = "", "", 0  # the turns so far, and the token that ends them
        ids: list[int] = []  # that text's tokens
        spans: list[slice] = []  # the answers among them that are in no path yet
        shown: list[str | bytes] = []
        for (prompt, answer), pictures in self._turns(chat, usage):
            prompt = self._expanded(prompt, pictures)
            if stop and prompt.startswith(text):
                added = stop + prompt[len(text) :]
                ids[-1:] = encoder.opening(added)
            else:
                paths += self._path(ids, spans, shown)
                added, ids, spans = prompt, self._started(prompt), []
            size = size + len(added)
            if size > LONG:
                encoder.refuse_early(len(ids))
            tail = added[max((match.start() for match in self._control.finditer(added)), default=0) :]
            before = self._tail_ids(tail) if len(tail) < _SHORT else encoder.opening(tail)
            joined = encoder.opening(tail + answer)
            apart = joined[: len(before)] != before
            target = encoder.apart(before, answer, joined) if apart else joined[len(before) :]
            self._check_end(target, usage)
            encoder.refuse_unknown(target, answer)
            spans.append(slice(len(ids), len(ids) + len(target)))
            if apart:
                paths += self._path(ids + target, spans, pictures)
                spans = []
            ids[len(ids) - len(before) :] = joined
            text, stop, shown = prompt + answer, self.endings.tokens[self.end_ids.index(target[-1])], pictures
        return paths + self._path(ids, spans, shown)

    def without_end(self, answer: str) -> str:
        """An answer that was saved with its end token gets it from the template, and must not have it twice."""
        ends = (*self._ends, *USUAL_ENDS)
        while answer.rstrip().endswith(ends):
            answer = answer.rstrip()
            answer = answer.removesuffix(next(filter(answer.endswith, ends)))
        return answer

    def is_templated(self, prompt: str) -> bool:
        """Whether a text already opens as the template's prompts do."""
        return prompt.lstrip().startswith(self._openings)

    def holds_turn(self, text: str) -> bool:
        """Whether a whole text has been through the template: it holds what that writes before an answer."""
        return bool(self._before_answer) and self._before_answer in text

    @cached_property
    def _before_answer(self) -> str:
        render = self.template.plain
        written = render.attempt([ASKED], ask=True), render.attempt([ASKED, ANSWERED])
        return commonprefix([text.partition(QUESTION)[2] for text in written]).strip()  # noqa: RUF071

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        written = self.template.plain.attempt([ASKED], ask=True).partition(QUESTION)[0]
        return (*self._control.findall(written), *written.strip().splitlines()[-1:])

    def _turns(self, chat: Chat, usage: Usage) -> Iterator[tuple[Turn, list[str | bytes]]]:
        """Each turn that is learnt, with the pictures before it."""
        wanted = chat.answers
        if not wanted:
            raise SnugpackError("the chat has no assistant turn to learn from.")
        if any(isinstance(chat.messages[place]["content"], list) for place in wanted):
            raise SnugpackError("an answer holds a picture, and only text can be learnt.")
        usage.share_args(chat.template_args)
        prepared, has_pictures = self._prepared(chat, usage), bool(chat.pictures)
        render = self.template.renderer(prepared)
        for need in sorted(render.needs - usage.amendments):
            usage.amendments.add(need)
            say_once(NOTICES[need])
        usage.unused += [f"chat_template_kwargs.{name}" for name in chat.template_args if not self.template.reads(name)]
        note_unread(render, prepared.messages, usage)
        turns = Turns(render, self.endings, self._block, usage.remarks).of(prepared.messages, wanted)
        pictures = (Chat(chat.messages[:place]).pictures if has_pictures else [] for place in wanted)
        return zip(turns, pictures, strict=True)

    def _started(self, prompt: str) -> list[int]:
        ids = self.encoder.opening(prompt)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _expanded(self, prompt: str, pictures: list[str | bytes]) -> str:
        return self._pictures.expand(prompt, pictures) if pictures else prompt

    @property
    def _pictures(self) -> PictureProcessor:
        assert self._processor is not None, "a chat with a picture is refused when it is prepared"
        return self._processor

    def _path(self, ids: list[int], spans: list[slice], pictures: list[str | bytes]) -> list[TokenPath]:
        """Nothing, without spans to learn."""
        if not spans:
            return []
        tokens = np.array(ids, dtype=np.int32)
        path = TokenPath(tokens, np.full_like(tokens, IGNORE))
        for span in spans:
            path.labels[span] = tokens[span]
        return [self._pictures.mark(path, pictures) if pictures else path]

    def _check_end(self, target: list[int], usage: Usage) -> None:
        if sum(map(target.count, set(self.end_ids))) != 1 or target[-1] not in self.end_ids:
            raise SnugpackError("an answer does not end in exactly one token that stops generation.")
        usage.end_tokens.add(target[-1])

    @cached_property
    def _block(self) -> ReasoningBlock:
        return reasoning_block(self.template)

    def _prepared(self, chat: Chat, usage: Usage) -> Chat:
        def escaped(value: Any, specials: re.Pattern[str]) -> Any:
            if isinstance(value, str):
                match = specials.search(value)
                if not match:
                    return value
                usage.remarks.add(f"text that spells the special token {match[0]}, and is trained as text")
                return self.encoder.escaped(value, specials)
            if isinstance(value, dict):
                return {escaped(key, specials): escaped(item, specials) for key, item in value.items()}
            return [escaped(item, specials) for item in value] if isinstance(value, list) else value

        def prepared(message: Message) -> Message:
            parts = message["content"]
            if isinstance(parts, list):
                if self._processor is None:
                    raise SnugpackError(_NO_PICTURES)
                message = {**message, "content": [{"type": "image"} if "image" in part else part for part in parts]}
            elif message["role"] == "assistant":
                message = {**message, "content": self.without_end(parts)}
            message = with_reasoning_apart(message) if self._block.needs_field else message
            return escaped(message, self._in_answers if message["role"] == "assistant" else self._control)

        tools, args = escaped([chat.tools, chat.template_args], self._control)
        return replace(chat, messages=list(map(prepared, chat.messages)), tools=tools, template_args=args)

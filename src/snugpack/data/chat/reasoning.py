"""How a template marks an assistant's reasoning."""

import re
from dataclasses import dataclass

from snugpack.data.chat.template import ANSWER, ANSWERED, ASKED, CALLED, QUESTION, REASONING, Renderer, Template
from snugpack.data.examples import Message

OPEN, CLOSE = "<think>", "</think>"
SWITCHES = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
"""The variables with which templates turn reasoning on."""

_INLINE = re.compile(rf"\s*(?:{OPEN})?(.*?){CLOSE}(.*)", re.DOTALL)


@dataclass(frozen=True)
class ReasoningBlock:
    opener: str = f"{OPEN}\n"
    closer: str = f"\n{CLOSE}\n\n"
    needs_field: bool = False  # the template always writes a block, and does not look for one in the text

    def is_open(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith((OPEN, self.opener.strip()))

    def is_closed(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith((CLOSE, self.closer.strip()))


def reasoning_block(template: Template) -> ReasoningBlock:
    switches = {name: value for name, value in SWITCHES.items() if template.reads(name)}
    plain, calling = template.plain.with_args(switches), template.calling.with_args(switches)
    thought = {"reasoning_content": REASONING}
    closer = _turn(plain, ANSWERED | thought).partition(REASONING)[2].partition(ANSWER)[0]
    if CLOSE in closer:
        inline = _turn(plain, {**ANSWERED, "content": f"{OPEN}{REASONING}{CLOSE}{ANSWER}"})
        return ReasoningBlock(closer=closer, needs_field=inline.count(CLOSE) > 1)
    header = _turn(plain, ANSWERED).partition(ANSWER)[0]
    for render, message in (plain, ANSWERED), (calling, CALLED):  # Gemma 4 writes reasoning only before a call
        body, whole = _turn(render, message).removeprefix(header), _turn(render, message | thought)
        opener, found, closer = whole[len(header) : len(whole) - len(body)].partition(REASONING)
        if found and opener.strip() and closer.strip() and whole.startswith(header) and whole.endswith(body):
            return ReasoningBlock(opener, closer)
    return ReasoningBlock()


def with_reasoning_apart(message: Message) -> Message:
    """An answer's ``<think>`` block as its ``reasoning_content``. The opening tag is often left to the prompt."""
    text = message["content"]
    if message["role"] != "assistant" or CLOSE not in text or message.get("reasoning_content"):
        return message
    reasoning, answer = _INLINE.fullmatch(text).groups()  # type: ignore[union-attr]
    return {**message, "content": answer.lstrip(), "reasoning_content": reasoning.strip()}


def _turn(render: Renderer, message: Message) -> str:
    return render.attempt([ASKED, message]).partition(QUESTION)[2]

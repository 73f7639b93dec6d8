"""A model's answers to prompts that are already tokenised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugpack.plan.sample import IGNORE, TokenPath


@dataclass(frozen=True)
class Answer:
    prompt: str
    completion: str  # without the token that ended it
    finished: bool  # False if it was cut off


def answer(
    model: Any,
    tokenizer: Any,
    prompt: Sequence[int],
    *,
    most: int,
    temperature: float = 0.0,
    ends: Sequence[int] = (),
    **inputs: torch.Tensor,
) -> Answer:
    """Up to ``most`` tokens from a model in evaluation mode. It stops at ``ends``, and where it would by itself.

    ``inputs`` are what the model reads besides tokens, such as pictures.
    """
    own = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    ends = [end for end in (*own, getattr(tokenizer, "eos_token_id", None), *ends) if end is not None]
    placed = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    written = written_tokens(model, prompt, most, temperature, ends, **placed)
    finished = written[-1] in ends
    return Answer(text_of(tokenizer, prompt), text_of(tokenizer, written[:-1] if finished else written), finished)


def written_tokens(
    model: Any, prompt: Sequence[int], most: int, temperature: float, ends: Sequence[int], **options: Any
) -> list[int]:
    """Return what the stock ``generate`` writes, which is given the ``options``."""
    options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"eos_token_id": list(ends), "pad_token_id": ends[0]} if ends else {}
    ids = torch.tensor([list(prompt)], device=model.device)
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, use_cache=True, **options
    )
    return output[0, len(prompt) :].tolist()


def prompt_of(path: TokenPath) -> list[int]:
    """The tokens before the first supervised one; or all of them, if that is the first."""
    return path.tokens[: int((path.labels != IGNORE).argmax()) or None].tolist()


def text_of(tokenizer: Any, ids: Sequence[int]) -> str:
    return " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(list(ids))

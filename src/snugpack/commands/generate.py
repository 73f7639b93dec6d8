"""``snugpack generate``: answers from a trained model, with prompts formed as in training."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from transformers import set_seed

from snugpack import models
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.files.find import find_source
from snugpack.data.formats import (
    column_names,
    recognise_samples,
    with_answer,
    with_formats,
)
from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.notices import logger
from snugpack.plan.sample import IGNORE
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import PROMPT_STYLE, open_model
from snugpack.tasks.folder import RESULTS, output_folder


def answers(recipe: Recipe, *, prefer_trained: bool) -> list[dict[str, Any]]:
    """With ``prefer_trained``, a recipe whose run has finished answers from that run's folder."""
    if recipe.task not in ("sft", "dpo"):
        raise SnugpackError(f"snugpack generate serves task=sft and dpo, not task={recipe.task}.")
    if prefer_trained and ((folder := output_folder(recipe, fresh=False)) / RESULTS).exists():
        recipe = replace(recipe, model=replace(recipe.model, name=str(folder), init="pretrained"))
    _, tokenizing, data = open_model(recipe)
    tokenizer = tokenizing.stock
    logger.info(f"Answering with {recipe.model.name}.")
    if recipe.prompt is not None:
        chat = _trained_on_chats(tokenizing.tokenizer) if data.chat is None else data.chat
        asked: list[Example] = [
            Chat([{"role": "user", "content": recipe.prompt}]) if chat else Plain(recipe.prompt, "")
        ]
    else:
        asked = _file_prompts(data, recipe.generate.rows)
    prompts = [
        example.paths[0].tokens.tolist() if isinstance(example, Tokens) else tokenizing.prompt(example)
        for example in asked
    ]
    room = (data.max_length or 1 << 30) - max(map(len, prompts), default=0)
    if room < 1:
        raise SnugpackError(f"A prompt leaves no room for an answer within data.max_length={data.max_length}.")
    set_seed(recipe.training.get("seed", 42))
    model = models.load_for_inference(recipe.model, PartialState(cpu=recipe.training.get("use_cpu", False)).device)
    ends = [*np.atleast_1d(model.generation_config.eos_token_id).tolist(), getattr(tokenizer, "eos_token_id", None)]
    if any(isinstance(example, Chat) for example in asked):
        ends.append(tokenizer.convert_tokens_to_ids(tokenizing.template.end_token))
    ends = [end for end in ends if end is not None]
    temperature = recipe.generate.temperature
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    results = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        most = min(room, recipe.generate.max_new_tokens)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, use_cache=True, **options
        )
        answer = output[0, len(prompt) :].tolist()
        if answer[-1] in ends:
            answer.pop()
        else:
            logger.info(f"An answer was cut off after {most} tokens; see generate.max_new_tokens.")
        texts = [" ".join(map(str, part)) if tokenizer is None else tokenizer.decode(part) for part in (prompt, answer)]
        results.append({"prompt": texts[0], "completion": texts[1]})
    return results


def _trained_on_chats(tokenizer: Any) -> bool:
    style = tokenizer.init_kwargs.get(PROMPT_STYLE, {"format": 1, "chat": bool(tokenizer.chat_template)})
    check_version(style["format"], 1, "The model's prompt style")
    return style["chat"]


def _file_prompts(data: Data, count: int) -> list[Example]:
    name = data.eval or data.train
    if not name:
        raise SnugpackError('Give a prompt, as in prompt="Hello", or a file of them as data.eval=rows.jsonl.')
    source = find_source(name, split="eval" if data.eval else "train", streaming=True, config_name=data.config_name)
    rows = islice(source.rows(column_names(data), data.sample_by), count)
    filled = map(with_answer, rows)
    return [_question(layout.read(row)[0]) for row, layout in with_formats(filled, data, recognise_samples)]


def _question(example: Example) -> Example:
    """The example without its last answer. Text with no prompt is continued."""
    if isinstance(example, Chat):
        answered = len(example.messages) > 1 and example.messages[-1]["role"] == "assistant"
        return replace(example, messages=example.messages[:-1]) if answered else example
    if isinstance(example, Plain):
        return Plain(example.completion if example.prompt is None else example.prompt, "")
    path = example.paths[0]
    return Tokens([path.take(slice(int((path.labels != IGNORE).argmax()) or None))])

"""``snugpack generate``: answers from a trained model, with prompts formed as in training."""

from dataclasses import replace
from itertools import islice
from typing import Any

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
from snugpack.settings.data import Data
from snugpack.settings.recipe import Recipe
from snugpack.tasks.answering import answer, prompt_of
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
    prompts = [prompt_of(one.paths[0]) if isinstance(one, Tokens) else tokenizing.prompt(one) for one in asked]
    room = (data.max_length or 1 << 30) - max(map(len, prompts), default=0)
    if room < 1:
        raise SnugpackError(f"A prompt leaves no room for an answer within data.max_length={data.max_length}.")
    set_seed(recipe.training.get("seed", 42))
    model = models.load_for_inference(recipe.model, PartialState(cpu=recipe.training.get("use_cpu", False)).device)
    chats = any(isinstance(example, Chat) for example in asked)
    ends = [tokenizer.convert_tokens_to_ids(tokenizing.template.end_token)] if chats else []
    most, results = min(room, recipe.generate.max_new_tokens), []
    for prompt in prompts:
        given = answer(model, tokenizer, prompt, most=most, temperature=recipe.generate.temperature, ends=ends)
        if not given.finished:
            logger.info(f"An answer was cut off after {most} tokens; see generate.max_new_tokens.")
        results.append({"prompt": given.prompt, "completion": given.completion})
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
    return example

"""``snugpack generate``: answers from a trained model, with prompts formed as in training."""

from dataclasses import replace
from typing import Any

import numpy as np
from accelerate import PartialState
from torch import Tensor
from transformers import set_seed

from snugpack import models
from snugpack.attach.model import check_ids, embedding_rows
from snugpack.data.chat.scaling import with_scaled_pictures
from snugpack.data.examples import Chat, Example, Plain, Tokens
from snugpack.data.files.find import source_of
from snugpack.data.files.findings import Findings
from snugpack.data.files.row import Row
from snugpack.data.formats import (
    column_names,
    recognise_samples,
    with_answer,
    with_formats,
)
from snugpack.data.tokens import ExampleTokenizer
from snugpack.errors import SnugpackError
from snugpack.models.answering import answer, prompt_of
from snugpack.models.opening import open_model
from snugpack.notices import logger
from snugpack.plan.sample import TokenPath
from snugpack.run.trained import as_trained, saved_task
from snugpack.settings.data import Data
from snugpack.settings.recipe import USUAL_ANSWER, Recipe
from snugpack.tasks.base import task_class
from snugpack.trainer.arguments import wants_cpu


def answers(recipe: Recipe) -> list[dict[str, Any]]:
    task = saved_task(recipe)
    if not task_class(task).answers_prompts:
        raise SnugpackError(f"snugpack generate serves task=sft and dpo, not task={task}.")
    opened = open_model(recipe)
    tokenizing, tokenizer = opened.tokenizing, opened.tokenizing.stock
    data = tokenizing.with_chat_default(as_trained(opened.data, tokenizer))
    logger.info(f"Answering with {recipe.model.name}.")
    if recipe.prompt is not None:
        asked = [_typed_prompt(recipe.prompt, recipe.generate.image, data, tokenizing)]
    elif recipe.generate.image:
        raise SnugpackError('generate.image goes with a prompt, as in prompt="What is this?".')
    else:
        asked = _file_prompts(data, recipe.generate.rows)
    asked = [tokenizing.written_out(example) or example for example in asked]
    prompts = [_prompt(example, tokenizing) for example in asked]
    room = (data.max_length or 1 << 30) - max((len(ids) for ids, _ in prompts), default=0)
    if room < 1:
        raise SnugpackError(f"A prompt leaves no room for an answer within data.max_length={data.max_length}.")
    set_seed(recipe.training.get("seed", 42))
    model = models.load_for_inference(recipe.model, "cpu" if wants_cpu(recipe) else PartialState().device)
    most, results = min(room, recipe.generate.max_new_tokens or USUAL_ANSWER), []
    for example, (ids, inputs) in zip(asked, prompts, strict=True):
        check_ids(np.array(ids), embedding_rows(model), "of the prompt's tokens")
        ends = tokenizing.end_tokens(chat=isinstance(example, Chat))
        given = answer(model, tokenizer, ids, most=most, temperature=recipe.generate.temperature, ends=ends, **inputs)
        if not given.finished:
            logger.info(f"An answer was cut off after {most} tokens; see generate.max_new_tokens.")
        results.append({"prompt": given.prompt, "completion": given.completion})
    return results


def _prompt(example: Example, tokenizing: ExampleTokenizer) -> tuple[list[int], dict[str, Tensor]]:
    """Return the tokens, and what the model has to know of any pictures among them."""
    if isinstance(example, Tokens):
        return prompt_of(example.paths[0]), {}
    ids, processor = tokenizing.prompt(example), tokenizing.processor
    if not (isinstance(example, Chat) and example.pictures and processor):
        return ids, {}
    return ids, processor.stock_inputs(processor.mark(TokenPath.causal(np.array(ids)), example.pictures))


def _typed_prompt(prompt: str, image: str | list[str] | None, data: Data, tokenizing: ExampleTokenizer) -> Example:
    if not image:
        return Chat([{"role": "user", "content": prompt}]) if data.chat else Plain(prompt, "")
    if tokenizing.processor is None:
        raise SnugpackError("generate.image needs a model that takes pictures, and this one takes only text.")
    pictures = [{"type": "image", "image": path} for path in ([image] if isinstance(image, str) else image)]
    asked = {"role": "user", "content": [*pictures, {"type": "text", "text": prompt}]}
    return Chat(with_scaled_pictures([asked], Row({}, "generate.image", 1), data.max_pixels))


def _file_prompts(data: Data, count: int) -> list[Example]:
    if not data.eval and not data.train:
        raise SnugpackError('Give a prompt, as in prompt="Hello", or a file of them as data.eval=rows.jsonl.')
    source = source_of(data, "eval" if data.eval else "train", streaming=True)
    findings = Findings(source.name, source.files, skip=True) if data.bad_rows == "skip" else None
    rows = map(with_answer, source.rows(column_names(data), data.sample_by, findings))
    questions: list[Example] = []
    for row, layout in with_formats(rows, data, recognise_samples):
        with row:
            questions += map(_question, layout.read(row)[:1])
        if len(questions) == count:
            break
    return questions


def _question(example: Example) -> Example:
    """Return the example without its last answer. Text with no prompt is continued."""
    if isinstance(example, Chat):
        answered = len(example.messages) > 1 and example.messages[-1]["role"] == "assistant"
        return replace(example, messages=example.messages[:-1]) if answered else example
    if isinstance(example, Plain):
        return Plain(example.completion if example.prompt is None else example.prompt, "")
    return example

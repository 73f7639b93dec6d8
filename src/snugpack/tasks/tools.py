"""``task=tools``, or ``snugpack gist learn``: a few tokens for each tool, taught by the frozen model itself."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, set_seed

from snugpack import models
from snugpack.data.cache import cached
from snugpack.data.chat.template import ASKED
from snugpack.data.samples import Facts, Splits
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.gist.learnt.agreement import compare, report
from snugpack.gist.learnt.definitions import read_definitions
from snugpack.gist.learnt.lessons import LEARNT, LONGEST_REQUEST, Course, Lesson, Question, Teacher
from snugpack.gist.learnt.prompts import Prompts
from snugpack.gist.learnt.requests import own_requests
from snugpack.gist.learnt.saving import highest_logits, save_with_tokens
from snugpack.gist.learnt.training import ROWS, Lessons, ToolsLoss, ToolsTrainer, with_tool_embeddings
from snugpack.models.loading import load_weights
from snugpack.models.opening import Opened, open_model
from snugpack.models.writing import Limits, write_answers
from snugpack.notices import logger
from snugpack.report.overview import overview, total_steps
from snugpack.report.page import Preview, render
from snugpack.report.progress import progress_bar
from snugpack.report.terminal import summary_table
from snugpack.run.checkpoint import staged
from snugpack.run.content import model_content
from snugpack.run.identity import check_source
from snugpack.run.note import Identity, Source
from snugpack.settings.recipe import Recipe
from snugpack.tasks.tokens import TokenTask
from snugpack.trainer import Trainer
from snugpack.trainer.arguments import wants_cpu
from snugpack.trainer.order import step_size

_COURSE, _FORMAT = "course.json", 1
_LONGEST_ANSWER = 160  # tokens, unless generate.max_new_tokens says otherwise
_USUAL_LESSONS = LEARNT + 2  # for each tool, once the answers that are not valid have been left out


class ToolsTask(TokenTask):
    """Its data is written by its model, so here reading the data does load weights. ``plan`` reads none."""

    has_telling_loss = False

    @classmethod
    def defaults(cls, recipe: Recipe) -> dict[str, Any]:
        """The model is frozen, and is mostly served in 16 bits or fewer. So a CPU too uses bfloat16 if it has that."""
        defaults = {"learning_rate": 0.03, "per_device_train_batch_size": 16, "num_train_epochs": 2}
        on_cpu = wants_cpu(recipe) or not torch.accelerator.is_available()
        is_open = on_cpu and not recipe.training.keys() & {"bf16", "fp16"}
        has_bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
        return defaults | ({"bf16": True, "use_cpu": True} if is_open and has_bf16 else {})

    @cached_property
    def opened(self) -> Opened:
        recipe = self.recipe
        unserved = {
            "a LoRA (merge it first)": recipe.model.uses_lora,
            "model.quantize": recipe.model.quantize,
            "model.init=random or model.config": recipe.model.init == "random" or recipe.model.config,
            "data.eval or data.eval_share": recipe.data.eval or recipe.data.eval_share,
            "data.streaming": recipe.data.streaming,
            "packing.order=grouped": recipe.packing.order == "grouped",
            "several processes": self.args.world_size > 1,
        }
        given = [name for name, is_given in unserved.items() if is_given]
        if given:
            raise SnugpackError(f"Tools are learnt without {given[0]}. Remove that.")
        return open_model(recipe)

    @cached_property
    def prompts(self) -> Prompts:
        definitions, tokenizing = read_definitions(self.recipe.gist), self.opened.tokenizing
        try:
            return Prompts(tokenizing, definitions, self.recipe.gist.share)
        except SnugpackError as error:
            raise SnugpackError(f"{self.recipe.model.name} cannot learn tools. {error}") from None

    @property
    def tokenizer(self) -> Any:
        return self.prompts.tokenizer

    @cached_property
    def course(self) -> Course:
        """It may hold the user's requests, so it is kept in the cache, and not in the run's folder."""

        def write(folder: Path) -> None:
            model = self._frozen
            logger.info(f"The model writes and answers requests for {len(self.prompts.definitions):,} tools.")
            set_seed(self.args.seed)
            teacher = Teacher(self.prompts, partial(_write, model), self._limits, self._room, self.args.seed)
            course = teacher.course(self._own)
            (folder / _COURSE).write_text(json.dumps(asdict(course)))

        room = self._room  # which refuses a tool that is too long, before any weight is loaded
        settings, content, template = self.recipe.model, self._content, self.opened.tokenizing.chats.template
        weights = str(self._frozen.dtype), model_content(str(settings.name), settings)  # which have been fetched by now
        key = "tools", _FORMAT, weights, template.source, template.plain.args, content, self.args.seed
        stored = read_json(cached((key, room, self._limits.most), write) / _COURSE)
        lessons, questions = [Lesson(**one) for one in stored["lessons"]], stored["questions"]
        return Course(lessons, [Question(**one) for one in questions], stored["calls"])

    def check_resumed(self, first: Identity, saved: Path) -> None:
        key = "data.train or tools" if self.recipe.data.train else "tools"
        check_source(first.data, Source(self.recipe.gist.tools, self._content), key, saved)

    def read_data(self) -> Splits:
        lessons = Lessons(self.course.lessons, self.prompts, self._room)
        lessons.facts = Facts(content=self._content)
        return Splits(lessons)

    def loss(self) -> ToolsLoss:
        return ToolsLoss(self.prompts, self.data.train.room, self.args.seed)

    def load_model(self) -> Any:
        return self._frozen

    def make_trainer(self, **options: Any) -> Trainer:
        return ToolsTrainer(**options)

    def preview(self) -> Preview:
        prompts = self.prompts
        tools, tokens = len(prompts.definitions), sum(map(len, prompts.starts))
        steps = total_steps(self.args, -(-tools * _USUAL_LESSONS // step_size(self.args)))
        summary = {"tools": tools, "tokens_before": sum(prompts.json_sizes), "tokens_after": tokens}
        summary |= {"own_requests": len(self._own), "limit_of_a_prompt": self._room}
        summary |= overview(self.recipe, self.args, steps, tokens * self.opened.config.get_text_config().hidden_size)
        table = {"about so many steps" if key == "total_steps" else key: value for key, value in summary.items()}
        return Preview(
            summary=summary,
            screen=summary_table(table),
            page=lambda: render("tools.html", name=self.recipe.gist.tools, table=table),
        )

    def finish(self, trainer: Trainer, folder: Path) -> dict[str, Any]:
        model, prompts = self._frozen.eval(), self.prompts
        logger.info("Comparing the tokens with the JSON, on requests that were not learnt from.")
        with highest_logits(model) as highest:
            compared = compare(prompts, self.course, partial(_write, model), self._limits, self._room)
        learnt, figures = report(prompts, self.course, compared)
        rows = model.get_input_embeddings().rows()
        with staged(folder) as staging:
            save_with_tokens(self.recipe.model, prompts.first_id, rows, highest, staging)
            self.tokenizer.chat_template = prompts.template(learnt)
            self.tokenizer.save_pretrained(staging)
        (folder / ROWS).unlink()  # a server would take it for a part of the model
        return {"tools": figures}

    @cached_property
    def _frozen(self) -> Any:
        dtype = models.compute_dtype(self.args)
        model = load_weights(self.recipe.model, models.load_config(self.recipe.model), AutoModelForCausalLM, dtype)
        return with_tool_embeddings(model.to(self.args.device).eval(), self.prompts)

    @cached_property
    def _own(self) -> list[Any]:
        return own_requests(self.opened.data, self.prompts)

    @cached_property
    def _content(self) -> str:
        tools = [definition.offered for definition in self.prompts.definitions]
        return hashlib.sha256(json.dumps([tools, self._own]).encode()).hexdigest()

    @property
    def _limits(self) -> Limits:
        most = self.recipe.generate.max_new_tokens or _LONGEST_ANSWER
        return Limits(ends=self.prompts.ends, most=most, is_enough=self.prompts.is_enough)

    @cached_property
    def _room(self) -> int:
        """The most tokens in a prompt."""
        limit, sizes = self.opened.data.max_length or 1 << 30, self.prompts.json_sizes
        largest = sizes.index(max(sizes))
        needed = len(self.prompts.tokens([ASKED], [largest])) + LONGEST_REQUEST + self._limits.most
        if needed > limit:
            raise SnugpackError(
                f"With a request and an answer, the tool {self.prompts.definitions[largest].name} needs {needed:,} "
                f"tokens, over data.max_length={limit}. Raise that, or shorten the tool."
            )
        return limit - self._limits.most


def _write(model: Any, title: str, prompts: Sequence[Sequence[int]], limits: Limits) -> list[list[int]]:
    """Answer behind a progress bar, or where there is no terminal, after a line."""
    with progress_bar() as bar:
        if bar.disable and prompts:
            logger.info(f"{title}: {len(prompts):,}")
        task = bar.add_task(title, total=len(prompts))
        return write_answers(model, prompts, limits, partial(bar.advance, task))

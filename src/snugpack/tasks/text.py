"""Tasks on files of text: for a language model, and for an encoder."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from snugpack.data.causal_reading import CausalReading
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.held_out import hold_out, note_overlap, trained_too
from snugpack.data.mixing import mixed
from snugpack.data.reading import Stream
from snugpack.data.samples import Facts, Splits
from snugpack.data.store import Store
from snugpack.errors import SnugpackError
from snugpack.losses.base import Loss
from snugpack.losses.matches import Matches
from snugpack.models.opening import Opened, open_model
from snugpack.notices import say_once
from snugpack.report.scores import Scored, text_figures
from snugpack.run.trained import PROMPT_STYLE, as_trained
from snugpack.settings.data import Data
from snugpack.tasks.tokens import TokenTask
from snugpack.trainer.order import order_seed
from snugpack.vision.processor import PictureProcessor


class TextTask(TokenTask):
    causal: ClassVar[bool]
    scoring_loss: ClassVar[type[Loss] | None] = None  # what ``snugpack eval`` computes, if it serves this task

    @cached_property
    def opened(self) -> Opened:
        return open_model(self.recipe, causal=self.causal)

    @property
    def tokenizer(self) -> Any:
        return self.opened.tokenizing.stock

    @property
    def processor(self) -> PictureProcessor | None:
        return self.opened.tokenizing.processor

    @abstractmethod
    def read(self, data: Data, split: str) -> Store:
        """Tokenise ``data.train`` or ``data.eval``."""

    def read_for_trained_model(self, data: Data, split: str) -> Store:
        """Read as the run did that saved the model."""
        return self.read(data, split)

    def figures(self, rows: Store, scored: Scored) -> dict[str, Any]:
        """Sum up the outputs of ``scoring_loss``."""
        raise NotImplementedError

    def read_data(self) -> Splits:
        self._require_data()
        return self.split(self.read(self.opened.data, "train"), self.read_held())

    def read_held(self) -> dict[str, Store]:
        return {name: self.read(own, "eval") for name, own in self.opened.data.eval_sets().items()}

    def split(self, train: Store, held: dict[str, Store]) -> Splits:
        """Hold out ``data.eval_share``, and then apply ``data.weights`` to the rest."""
        data, seed = self.recipe.data, order_seed(self.args)
        if data.eval_share:
            train, held = hold_out(train, data, seed)
        train, sources = mixed(train, data, seed)
        note_overlap(train, held, data)
        return Splits(train, held, sources, trained_too(train, held))

    def _require_data(self) -> None:
        if not self.recipe.data.train:
            raise SnugpackError("Name the data, as in data.train=rows.jsonl.")


class CausalTask(TextTask):
    """A language model on text, prompts with answers, or chats."""

    causal = takes_liger = answers_prompts = True
    scoring_loss = Matches
    pairs: ClassVar[bool] = False  # whether a row has a chosen and a rejected answer

    def reading(self, data: Data, split: str = "train") -> CausalReading:
        return CausalReading(data, self.opened.tokenizing, split, pairs=self.pairs)

    def read(self, data: Data, split: str) -> Store:
        return self.reading(data, split).store()

    def read_for_trained_model(self, data: Data, split: str) -> Store:
        return self.read(as_trained(data, self.tokenizer), split)

    def figures(self, rows: Store, scored: Scored) -> dict[str, Any]:
        return text_figures(rows, scored, pairs=self.pairs)

    def read_data(self) -> Splits:
        self._require_data()
        data = self.opened.data
        if data.streaming:
            if self.args.max_steps < 1 or data.eval_share:
                raise SnugpackError("A stream has no known length: set training.max_steps, and data.eval to evaluate.")
            splits = Splits(held=self.read_held(), train=Stream(self.reading(data)))
        else:
            held, train = self.read_held(), self.read(data, "train")
            if not train.totals()["supervised_tokens"]:
                raise SnugpackError(f"{data.name()} has no supervised token, so there is nothing to learn.")
            splits = self.split(train, held)
        if self.tokenizer is not None:
            self._fit_tokenizer(splits)
        return splits

    def trained_template(self, facts: Facts, *, streaming: bool = False) -> Any:
        """Return the chat template that writes what is trained."""
        if facts.chat_template is not None and not self.opened.data.chat_template:
            return facts.chat_template
        template = self.opened.tokenizing.chats.template
        if streaming:  # rows that have not been read yet may need any amendment
            return template.amended(template.possible_needs, {})
        return template.amended(facts.amendments, facts.template_args)

    def _fit_tokenizer(self, splits: Splits) -> None:
        """Make the tokenizer that will be saved write what is trained."""
        data, facts, tokenizer = self.opened.data, splits.facts, self.tokenizer
        if facts.chat or data.template_args:
            tokenizer.chat_template = self.trained_template(facts, streaming=data.streaming)
        if data.chat_template:
            foreign = self.opened.tokenizing.chats.template.markers - tokenizer.get_vocab().keys()
            if foreign:
                say_once(
                    f"data.chat_template writes {min(foreign)}, which is no token of this model and is trained as text."
                )
        if not facts.chat and (data.chat_template or data.template_args):
            say_once("These rows are not chats, so data.chat_template and data.template_args are only saved.")
        tokenizer.init_kwargs[PROMPT_STYLE] = {"format": 1, "chat": facts.chat}


class EncoderTask(TextTask):
    """An encoder on texts or pairs of texts. Each sample has the extra ``number``: its place in its file."""

    causal = False
    labelled: ClassVar[bool] = False  # whether each row has a class or a number

    def read(self, data: Data, split: str) -> Store:
        if data.streaming:
            raise SnugpackError(
                f"task={self.recipe.task} does not stream; it maps its tokens from disk. Remove data.streaming."
            )
        rows = EncoderReading(data, self.opened.tokenizing, split, labelled=self.labelled).store()
        rows.extras["number"] = np.arange(len(rows))
        return rows

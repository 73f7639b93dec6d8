"""``task=gist``: learn to write calls from compressed documentation."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from snugpack.data.samples import Splits
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.documentation import cue_of
from snugpack.gist.data.signature import NO_PREFERENCE
from snugpack.gist.data.splits import training_cases
from snugpack.gist.embeddings import add_rows, lora_options
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.evaluation import compression
from snugpack.gist.scheme import Scheme, add_scheme, read_scheme
from snugpack.gist.training import ChoosingLoss, GistLoss, TokenizedCases, find_limit
from snugpack.models import load_config, load_tokenizer
from snugpack.report.page import Preview
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.tokens import TokenTask


class GistTask(TokenTask):
    takes_liger = True
    runs_in_stock = False  # its tools have to be hidden behind their gists
    formatter: Formatter  # once the data has been read
    _has_new_tokens: bool  # whether the model has yet to get its gist tokens

    @classmethod
    def defaults(cls, recipe: Recipe) -> dict[str, Any]:
        return {"per_device_eval_batch_size": 32}

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.recipe.model)

    def read_data(self) -> Splits:
        recipe, gist = self.recipe, self.recipe.gist
        before = read_scheme(self.tokenizer, str(recipe.model.name))
        limit, too_long = find_limit(load_config(recipe.model), recipe.data), recipe.data.too_long
        if before:
            unset = [name for name in ("mode", "k", "keep_names") if getattr(gist, name) is None]
            gist = replace(gist, **{name: getattr(before, name) for name in unset})
        evaluating = self.args.do_eval or gist.eval_on_test
        cases, held = training_cases(replace(recipe, gist=gist), self.args.seed, evaluating=evaluating)
        scheme = add_scheme(self.tokenizer, gist, _common_cue(cases), _no_preference(cases, before))
        self.formatter = Formatter(self.tokenizer, scheme)
        self._has_new_tokens = before is None
        train = TokenizedCases(cases, self.formatter, limit, too_long, rewrite=gist.reconstruct > 0)
        train.facts = replace(train.facts, content=_content(cases))
        return Splits(train, {"": TokenizedCases(held, self.formatter, limit, too_long)} if held else {})

    def loss(self) -> GistLoss:
        kind = ChoosingLoss if self.formatter.scheme.keep_names else GistLoss
        return kind(self.formatter, reconstruct=self.recipe.gist.reconstruct, seed=self.args.seed)

    def load_model(self) -> Any:
        checkpoint, scheme = self.args.resume_from_checkpoint, self.formatter.scheme
        if checkpoint:
            trained = read_scheme(load_tokenizer(Model(name=checkpoint)), checkpoint)
            if trained is None:
                raise SnugpackError(f"{checkpoint} was not trained with gists, so task=gist cannot resume it.")
            trained.check(Gist(mode=scheme.mode, k=scheme.k, keep_names=scheme.keep_names), checkpoint)
        return super().load_model()

    def adapt(self, base: Any) -> dict[str, Any]:
        settings, scheme = self.recipe.model, self.formatter.scheme
        if self._has_new_tokens or settings.init == "random":
            if hasattr(base, "peft_config"):
                raise SnugpackError(f"{settings.name} is an adapter without gist tokens. Start from a merged model.")
            add_rows(base, scheme, self.tokenizer)
        return lora_options(base, scheme)

    def preview(self) -> Preview:
        shown = super().preview()
        return replace(shown, summary=shown.summary | compression(self.data.train))


def _content(cases: Sequence[Case]) -> str:
    digest = hashlib.sha256()
    for case in cases:
        lines = (tool.documentation.as_line() for tool in case.tools)
        digest.update(json.dumps([*lines, case.dialogue, case.answer]).encode())
    return digest.hexdigest()


def _common_cue(cases: Sequence[Case]) -> str | None:
    cues = {cue_of(case.dialogue) for case in cases}
    return cues.pop() if len(cues) == 1 else None


def _no_preference(cases: Sequence[Case], before: Scheme | None) -> bool | None:
    """Return whether the model learns "dontcare" as no value, as SGD's records teach it. They have no schema."""
    taught: set[bool | None] = {not case.tool.signature.rules for case in cases if NO_PREFERENCE in case.answer}
    if before is not None and before.no_preference is not False:
        taught.add(before.no_preference)
    return None if len(taught) > 1 else next(iter(taught), False)

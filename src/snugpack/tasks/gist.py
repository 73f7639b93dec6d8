"""``task=gist``: learn to write calls from compressed documentation."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.documentation import cue_of
from snugpack.gist.data.splits import training_cases
from snugpack.gist.embeddings import add_rows, lora_options
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.evaluation import compression
from snugpack.gist.scheme import add_scheme, read_scheme
from snugpack.gist.training import ChoosingLoss, GistLoss, TokenizedCases, find_limit
from snugpack.models import load_config, load_tokenizer
from snugpack.objective import TokenObjective
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.datasets import Datasets
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import token_preview
from snugpack.tasks.token_job import token_job


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {"per_device_eval_batch_size": 32}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    sets, loss, _ = _load(recipe, args)
    shown = token_preview(recipe, args, sets, TokenObjective(loss, recipe.packing))
    return replace(shown, summary=shown.summary | compression(sets.train))


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    sets, loss, new = _load(recipe, args)
    scheme = loss.formatter.scheme
    if checkpoint := args.resume_from_checkpoint:
        trained = read_scheme(load_tokenizer(Model(name=checkpoint)), checkpoint)
        if trained is None:
            raise SnugpackError(f"{checkpoint} was not trained with gists, so task=gist cannot resume it.")
        trained.check(Gist(mode=scheme.mode, k=scheme.k, keep_names=scheme.keep_names), checkpoint)

    def adapt(base: Any) -> dict[str, Any]:
        if new or recipe.model.init == "random":
            if hasattr(base, "peft_config"):
                raise SnugpackError(
                    f"{recipe.model.name} is an adapter without gist tokens. Start from a merged model."
                )
            add_rows(base, scheme, sets.tokenizer)
        return lora_options(base, scheme)

    return token_job(recipe, args, sets, TokenObjective(loss, recipe.packing), adapt=adapt)


def _load(recipe: Recipe, args: TrainingArguments) -> tuple[Datasets, GistLoss, bool]:
    """The data, the loss, and whether the gist tokens are new to the model."""
    gist = recipe.gist
    tokenizer, limit = load_tokenizer(recipe.model), find_limit(load_config(recipe.model), recipe.data)
    if before := read_scheme(tokenizer, str(recipe.model.name)):
        inherited = {name: getattr(before, name) for name in ("mode", "k", "keep_names") if getattr(gist, name) is None}
        gist = replace(gist, **inherited)
    cases, held = training_cases(replace(recipe, gist=gist), args.seed, evaluating=args.do_eval or gist.eval_on_test)
    formatter = Formatter(tokenizer, add_scheme(tokenizer, gist, _common_cue(cases)))
    chance, too_long = recipe.gist.reconstruct, recipe.data.too_long
    train = TokenizedCases(cases, formatter, limit, too_long, rewrite=chance > 0)
    facts = {
        "format": f"gist, mode {formatter.scheme.mode}" + ", with names" * formatter.scheme.keep_names,
        "too_long": {"samples_touched": train.over},
        "content": _content(cases),
    }
    sets = Datasets(tokenizer, train, TokenizedCases(held, formatter, limit, too_long) if held else None, facts)
    loss = ChoosingLoss if gist.keep_names else GistLoss
    return sets, loss(formatter, reconstruct=chance, seed=args.seed), before is None


def _content(cases: Sequence[Case]) -> str:
    digest = hashlib.sha256()
    for case in cases:
        lines = (tool.documentation.as_line() for tool in case.tools)
        digest.update(json.dumps([*lines, case.dialogue, case.answer]).encode())
    return digest.hexdigest()


def _common_cue(cases: Sequence[Case]) -> str | None:
    cues = {cue_of(case.dialogue) for case in cases}
    return cues.pop() if len(cues) == 1 else None

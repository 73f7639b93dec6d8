"""``task=gist``: learn to write calls from compressed documentation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.gist.case import Case
from snugpack.gist.documentation import cue_of
from snugpack.gist.embeddings import add_rows, with_lora
from snugpack.gist.evaluation import compression
from snugpack.gist.layout import Layout
from snugpack.gist.samples import GistObjective, Rows, find_limit
from snugpack.gist.scheme import add_scheme, read_scheme
from snugpack.gist.splits import training_cases
from snugpack.models import keep_unnamed_base, load_base, load_config, load_tokenizer
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.recipe import Recipe
from snugpack.tasks.folder import starting_point
from snugpack.tasks.job import Job, Preview
from snugpack.tasks.preview import text_preview
from snugpack.tasks.sft import save_merged
from snugpack.tasks.text import Text


def defaults(recipe: Recipe) -> dict[str, Any]:
    return {"per_device_eval_batch_size": 32}


def preview(recipe: Recipe, args: TrainingArguments) -> Preview:
    objective, train, held, _ = _samples(recipe, args)
    layout = objective.layout
    facts = {
        "format": f"gist, mode {layout.scheme.mode}",
        "too_long": {"samples_touched": train.over},
    }
    text = Text(layout.tokenizer, train, held, facts)
    shown = text_preview(
        recipe, args, text, partial(GistObjective, layout=layout, reconstruct=objective.reconstruct, seed=args.seed)
    )
    return replace(shown, figures=shown.figures | compression(train))


def job(recipe: Recipe, args: TrainingArguments) -> Job:
    objective, train, held, new = _samples(recipe, args)
    tokenizer, scheme = objective.layout.tokenizer, objective.layout.scheme
    if recipe.training.get("resume_from_checkpoint") and (checkpoint := starting_point(recipe)[1]):
        trained = read_scheme(load_tokenizer(Model(name=checkpoint)), checkpoint)
        if trained is None:
            raise SnugpackError(f"{checkpoint} was not trained with gists, so task=gist cannot resume it.")
        trained.check(Gist(mode=scheme.mode, k=scheme.k), checkpoint)
    for rows in filter(None, (train, held)):
        objective.extent(rows, args.device.type).check(recipe.packing.budget, objective.unit)
    model = load_base(recipe.model, args)
    if new or recipe.model.init == "random":
        if hasattr(model, "peft_config"):
            raise SnugpackError(f"{recipe.model.name} is an adapter without gist tokens. Start from a merged model.")
        add_rows(model, scheme)
    keep_unnamed_base(model, recipe.model, args)
    model = with_lora(model, recipe.model.lora, scheme)
    finish = partial(save_merged, recipe.model)
    return Job(model=model, objective=objective, train=train, eval=held, tokenizer=tokenizer, finish=finish)


def _samples(recipe: Recipe, args: TrainingArguments) -> tuple[GistObjective, Rows, Rows | None, bool]:
    """The objective, the training and evaluation rows, and whether the gist tokens are new to the model."""
    gist = recipe.gist
    tokenizer, limit = load_tokenizer(recipe.model), find_limit(load_config(recipe.model), recipe.data)
    cases, held = training_cases(recipe, args.seed, evaluating=args.do_eval or gist.eval_on_test)
    before = read_scheme(tokenizer, str(recipe.model.name))
    if before:
        gist = Gist(mode=gist.mode or before.mode, k=before.k if gist.k is None else gist.k)
    layout = Layout(tokenizer, add_scheme(tokenizer, gist, _common_cue(cases)))
    chance, too_long = recipe.gist.reconstruct, recipe.data.too_long
    return (
        GistObjective(recipe.packing, layout, reconstruct=chance, seed=args.seed),
        Rows(cases, layout, limit, too_long, rewrite=chance > 0),
        Rows(held, layout, limit, too_long) if held else None,
        before is None,
    )


def _common_cue(cases: Sequence[Case]) -> str | None:
    cues = {cue_of(case.dialogue) for case in cases}
    return cues.pop() if len(cues) == 1 else None

"""``snugpack gist eval``, ``compress`` and ``call``: what they do with a recipe."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from snugpack.errors import SnugpackError
from snugpack.files import read_json, replacing
from snugpack.gist.data.splits import evaluation_cases
from snugpack.gist.inference.calls import Call
from snugpack.gist.inference.decoding import Decoder
from snugpack.gist.inference.evaluation import evaluate
from snugpack.gist.inference.model import GistModel, load_checkpoint, trained_scheme
from snugpack.gist.inference.store import Gists
from snugpack.gist.training import TokenizedCases, find_limit
from snugpack.report.progress import progress_bar
from snugpack.run.finding import trained_weights
from snugpack.settings.recipe import USUAL_ANSWER, Recipe
from snugpack.tasks.gist import GistTask
from snugpack.trainer.arguments import wants_cpu


def with_checkpoint(recipe: Recipe) -> Recipe:
    """Return the recipe with what it trained as its model, so that one recipe serves training and all that follows."""
    folder = trained_weights(replace(recipe, task="gist"))
    return replace(recipe, model=replace(recipe.model, name=str(folder))) if folder else recipe


def score(recipe: Recipe) -> dict[str, Any]:
    size = (GistTask.defaults(recipe) | recipe.training)["per_device_eval_batch_size"]
    if size < 1:
        raise SnugpackError(f"training.per_device_eval_batch_size={size} must be 1 or more.")
    _, scheme = trained_scheme(recipe.model, recipe.gist)
    gist = replace(recipe.gist, keep_names=scheme.keep_names)
    constrain = scheme.keep_names if gist.constrain is None else gist.constrain
    name, cases = evaluation_cases(replace(recipe, gist=gist), recipe.training.get("seed", 42))
    # A question is put as `gist call` would put it.
    cases = [replace(c, dialogue=scheme.quoted(c.dialogue)) if c.category else c for c in cases]
    state = PartialState(cpu=_device(recipe) == "cpu")
    model, formatter = load_checkpoint(recipe.model, recipe.gist, state.device)
    rows = TokenizedCases(cases, formatter, find_limit(model.config, recipe.data), recipe.data.too_long)
    folder = Path(str(recipe.model.name)).expanduser()
    default = (folder if folder.is_dir() else Path()) / "predictions" / f"{name}.jsonl"
    path = Path(recipe.gist.predictions or default).expanduser()
    if path.suffix != ".jsonl":
        raise SnugpackError(f"gist.predictions={path} must end in .jsonl.")
    bar = progress_bar()
    task, start = bar.add_task("Decoding", total=len(rows)), time.perf_counter()
    # The draft is opened first, so that a path that cannot be written fails before the work.
    with replacing(path) if state.is_main_process else nullcontext() as draft, bar:
        scores, lines = evaluate(
            Decoder(model, formatter, find_limit(model.config).tokens),
            rows,
            batch_size=size,
            max_new_tokens=recipe.generate.max_new_tokens or USUAL_ANSWER,
            constrain=constrain,
            process=state.process_index,
            processes=state.num_processes,
            advance=lambda count: bar.advance(task, count),
        )
        if draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    over = {"dropped" if recipe.data.too_long == "drop" else "truncated": rows.over} if rows.over else {}
    about = {"model": recipe.model.name, "mode": scheme.mode, "split": name, "constrained": constrain}
    work = {"processes": state.num_processes, "seconds": time.perf_counter() - start}
    return about | scores | over | work | {"predictions": str(path)}


def compress(recipe: Recipe) -> dict[str, Any]:
    if not recipe.gist.tools:
        raise SnugpackError("Name a JSON file of tool definitions, as in tools=tools.json.")
    tools = Path(recipe.gist.tools).expanduser()
    path = Path(recipe.gist.file).expanduser() if recipe.gist.file else tools.with_suffix(".safetensors")
    if path.exists():
        try:
            Gists.load(path)
        except SnugpackError:
            raise SnugpackError(
                f"{path} exists and is no gist file that can be replaced. Choose another gist.file."
            ) from None
    gists = _model(recipe).compress(tools, bad_tools=recipe.gist.bad_tools)
    gists.save(path)
    functions = gists.functions.values()
    return {
        "file": str(path),
        "functions": list(gists.functions),
        "documentation_tokens": sum(function.text_tokens for function in functions),
        "stored_gists": sum(len(function.compressed.owners) for function in functions),
        "cache_bytes": sum(function.compressed.nbytes for function in functions),
    }


def call(recipe: Recipe) -> Call:
    gist = recipe.gist
    if not gist.file:
        raise SnugpackError("Name the file that `snugpack gist compress` wrote, as in gist.file=tools.safetensors.")
    if (recipe.prompt is None) == (gist.dialogue is None):
        raise SnugpackError('Give either prompt="what the user said", or dialogue=FILE.json with a list of messages.')
    gists = Gists.load(Path(gist.file).expanduser())
    gists = gists if gist.offer is None else gists.offer(gist.offer)
    if gist.function is not None or not gists.keep_names:
        gists.choose(gist.function)
    dialogue: Any = (
        recipe.prompt if gist.dialogue is None else read_json(Path(gist.dialogue).expanduser(), unique_keys=True)
    )
    most, constrain = recipe.generate.max_new_tokens, gist.constrain is not False
    return _model(recipe).call(gists, dialogue, function=gist.function, max_new_tokens=most, constrain=constrain)


def _model(recipe: Recipe) -> GistModel:
    loaded = load_checkpoint(recipe.model, recipe.gist, _device(recipe))
    return GistModel(*loaded, str(recipe.model.name), _settings=recipe.model)


def _device(recipe: Recipe) -> str:
    return "cuda" if torch.cuda.is_available() and not wants_cpu(recipe) else "cpu"

"""``gist learn`` on small shapes with a scripted teacher: a step against the stock Trainer, and ten times the tools.

python -m benchmarks.tools_speed
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import transformers

import snugpack
from benchmarks import harness
from benchmarks.scripted_teacher import numbered_tools, scripted
from snugpack.commands.bench.stock import flattened
from snugpack.commands.train import run
from snugpack.data.padding import pad_rows
from snugpack.recipe import read_recipe
from snugpack.tasks.tools import ToolsTask

STEP, STEPS, LAYERS = 16, 3, 2


def write_model(folder: Path, **shape: int) -> Any:
    """Return the tokenizer. It is SmolLM2's cut down to bytes and common words, with Qwen's template."""
    text = json.dumps(numbered_tools(400)) + files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()
    tokenizer = harness.smol_tokenizer().train_new_from_iterator(
        [text], harness.vocabulary(LAYERS), show_progress=False
    )
    tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()
    config = harness.smol_shape(LAYERS).config
    config.update(shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def recipe_for(folder: Path, count: int) -> Any:
    tools = folder / f"tools-{count}.json"
    tools.write_text(json.dumps(numbered_tools(count)))
    words = f"model.name={folder / 'model'}", f"tools={tools}", f"training.output_dir={folder / str(count)}"
    return read_recipe(["task=tools", "training.use_cpu=true", "training.bf16=false", *words])


def step_speed(folder: Path) -> bool:
    """Both arms get the rows of the same steps. The stock one computes no padding and no unread logits."""
    recipe = recipe_for(folder, 40)
    with scripted(write_model(folder / "model")):
        task = ToolsTask(recipe)
        drawn = [[task.data.train[index] for index in step] for step in task.first_epoch()[: STEPS + 1]]
    samples = [task.planner.loss.samples(step, epoch=0, training=True) for step in drawn]
    paths = [[sample.paths[0] for sample in step] for step in samples]
    steps = [[{"input_ids": one.tokens.tolist(), "labels": one.labels.tolist()} for one in step] for step in paths]

    def trainer(kind: Any) -> Any:
        rows = [row for step in steps for row in step]
        collator = flattened if kind is transformers.Trainer else pad_rows
        return kind(ToolsTask(recipe).load_model(), harness.arguments(STEP, 1), collator, rows)

    results = {
        kind.__module__: harness.timed(partial(trainer, kind)) for kind in (transformers.Trainer, snugpack.Trainer)
    }
    harness.check_same_losses(results)
    stock, own = (result.seconds / STEPS for result in results.values())
    ratio = harness.token_ratio(steps[1:])
    print(f"A step of 40 tools: token ratio {ratio:.2f}; stock {stock:.2f} s, snugpack {own:.2f} s")
    return harness.judge("speed", stock / own, 0.8 * ratio)


def growth(folder: Path) -> bool:
    """Both counts are past the most that are on offer at once, so a step costs the same."""
    narrow = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    tokenizer, seconds = write_model(folder / "model", **narrow), []
    for count in 48, 480:
        started = time.perf_counter()
        with scripted(tokenizer):
            run(recipe_for(folder, count))
        seconds.append(time.perf_counter() - started)
    print(f"The whole command, 64 wide: {seconds[0]:.0f} s for 48 tools, and {seconds[1]:.0f} s for 480")
    return harness.judge("the time, for ten times the tools", seconds[1] / seconds[0], 12, at_most=True)


def main() -> None:
    transformers.logging.set_verbosity_error()
    outcomes = []
    for part in step_speed, growth:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SNUGPACK_CACHE"] = folder
            outcomes.append(part(Path(folder)))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

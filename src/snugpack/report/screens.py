"""What ``snugpack train`` prints before its first step and after its last. ``--json`` has every figure."""

import shlex
from collections.abc import Sized
from typing import Any

from rich.console import Group
from rich.text import Text

from snugpack.data.samples import Splits
from snugpack.report.terminal import printable, spelt, summary_table
from snugpack.settings.recipe import Recipe

_DEVICES = {"cpu": "the CPU", "cuda": "the GPU"}


def plan_lines(recipe: Recipe, data: Splits, course: dict[str, Any]) -> list[str]:
    """``course`` is what ``overview`` returns."""
    rows = _counted(len(data.train), "sample") if isinstance(data.train, Sized) else "a stream"
    held = sum(map(len, data.held.values()))
    lines = [f"Data: {rows} to train on" + (f", and {held:,} to evaluate." if held else ".")]
    if data.facts.skipped_rows:
        lines[0] += f" Skipped {_counted(data.facts.skipped_rows, 'bad row')}."
    if data.facts.form:
        lines.append(f"      {data.facts.form}")
    lines += [f"      {spelt(source)}" for source in data.sources]
    what = "the tools' tokens" if recipe.task == "tools" else "a LoRA" if recipe.model.uses_lora else "the model"
    kind, _, detail = course["device"].partition(" ")
    device = f"{_DEVICES.get(kind.rstrip(','), kind.rstrip(','))}{',' if kind.endswith(',') else ''} {detail}".strip()
    lines.append(
        f"Training {what}: {course['trained_parameters']:,} parameters, in {course['precision']}, on {device}."
    )
    epochs = f" ({_counted(course['epochs'], 'epoch')})" if "epochs" in course else ""
    steps = f"{_counted(course['total_steps'], 'step')} of {_counted(course['step_size'], 'sample')}{epochs}"
    return [*lines, f"Plan: {steps}, at a learning rate of {course['learning_rate']:g}."]


def next_command(recipe: Recipe, folder: str) -> str:
    """Return what someone would type to try the result."""
    model = shlex.quote(f"model.name={folder}")
    if recipe.task == "gist":
        return f"snugpack gist eval {shlex.quote(f'{folder}/recipe.yaml')}"
    if recipe.task == "tools":
        return f"python convert_hf_to_gguf.py {shlex.quote(folder)}  # for llama.cpp. transformers loads it as it is"
    if recipe.task == "classify":
        return f"snugpack eval {shlex.quote(f'{folder}/recipe.yaml')}"
    if recipe.task == "mlm":
        return f"snugpack train task=classify {model} data.train=labelled.csv"
    return f'snugpack generate {model} prompt="{"a photo of a cat" if recipe.task == "diffusion" else "Your question"}"'


def result_screen(summary: dict[str, Any]) -> Group:
    if summary.get("interrupted"):
        return Group(
            Text(printable(f"Stopped after {_counted(summary['steps'], 'step')}, in {summary['output_dir']}."))
        )
    parts: list[Any] = [""]
    if "answers" in summary:
        parts.append(Text(f"The model's answers to {summary['answers_to']}:", "bold"))
        for answer in summary["answers"]:
            parts += [summary_table(answer), ""]
    parts.append(summary_table(_figures(summary)))
    if "hint" in summary:
        parts += ["", Text(summary["hint"])]
    return Group(*parts)


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    minutes, seconds = divmod(round(summary["seconds"]), 60)
    took = f"{minutes:,} min {seconds} s" if minutes else f"{seconds} s"
    shown = {"trained": f"{_counted(summary['steps'], 'step')} in {took}"}
    if summary.get("work_saved", 0) >= 0.005:
        shown["trained"] += f", with {summary['work_saved']:.0%} less work than padded batches take"
    shown["training loss"] = f"{summary['train_loss']:.4g} on average"
    for key, value in summary.items():
        name = key.replace("eval_", "evaluation ", 1).replace("mean_", "")
        if key.startswith("eval_") and key.endswith("_loss"):
            before = summary.get(f"{key}_before")
            shown[name] = f"{value:.4g}" if before is None else f"{before:.4g} before, {value:.4g} after"
        elif key.startswith("eval_") and key.endswith("accuracy"):
            shown[name] = f"{value:.1%}"
    shown |= _learnt_tools(summary["tools"]) if "tools" in summary else {}
    if "eval_rows_trained_on" in summary:
        shown["not held out"] = f"{_counted(summary['eval_rows_trained_on'], 'evaluation row')}, also trained on"
    files = {"loss_curve": "loss curve", "predictions": "predictions", "output_dir": "saved in", "merged": "merged"}
    return shown | {name: summary[key] for key, name in (files | {"uploaded": "uploaded"}).items() if key in summary}


def _learnt_tools(tools: dict[str, Any]) -> dict[str, str]:
    asked = _counted(tools["requests"], "held-out request")
    same = f"{tools['same_tools']:,} got the same tools and {tools['same_calls']:,} the same arguments too"
    shown = {
        "tools learnt": f"{tools['learnt']:,}",
        "their tokens": f"{tools['tokens_before']:,} before, {tools['tokens_after']:,} after",
        "as with the JSON": f"of {asked}, {same}",
        "worst tools": ", ".join(tools["worst"]),
        "stay text": ", ".join(tools["stay_text"]),
    }
    return {name: text for name, text in shown.items() if text}


def _counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")

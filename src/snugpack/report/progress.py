"""The progress bar."""

import os
import re
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from transformers import TrainerCallback, TrainerState

_QUIET_SECONDS = 10  # between lines, where output is a file


def progress_bar(*, transient: bool = True) -> Progress:
    """Shown on standard error, by the first process, if that is a terminal."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (BarColumn(10), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    shown = console.is_terminal and os.environ.get("RANK", "0") == "0"
    return Progress(*columns, console=console, transient=transient, disable=not shown)


class TrainingProgress(TrainerCallback):
    """A bar on a terminal; elsewhere a line now and then."""

    def __init__(self) -> None:
        self._bar = progress_bar(transient=False)
        self._console = self._bar.console
        self._task = self._bar.add_task("", start=False)
        self._printed = 0.0

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._bar.reset(self._task, total=state.max_steps, completed=state.global_step)
            self._bar.start()

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._bar.update(self._task, completed=state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step}/{state.max_steps}"
        if "eval_loss" in logs:
            sets = [(match[1], logs[name]) for name in logs if (match := re.fullmatch(r"eval_(.+)_loss", name))]
            each = "".join(f"  {name} {loss:.4f}" for name, loss in sets)
            self._console.print(f"{step}  evaluation loss {logs['eval_loss']:.4f}{each}", soft_wrap=True)
        if "loss" not in logs:
            return
        text = f"loss {logs['loss']:.4f}"
        for unit in "tokens", "pixels":
            speed = logs.get(f"real_{unit}_per_second")
            if speed:
                text += f"  {speed:,.0f} {unit}/s"
        saved = logs.get("work_saved")
        if saved is not None:  # a path for each turn can cost more than a padded chat
            text += f"  {saved:.0%} of work saved" if saved >= 0 else f"  {-saved:.0%} more work than padding"
        self._bar.update(self._task, description=text)
        due = time.monotonic() - self._printed > _QUIET_SECONDS or state.global_step == state.max_steps
        if self._bar.disable and due:
            self._console.print(f"{step}  {text}", soft_wrap=True)
            self._printed = time.monotonic()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

"""Checkpoints that appear whole or not at all, and that remember the budget."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from transformers.trainer_utils import rotate_checkpoints

from snugpack.files import check_version, move_entries, read_json

STAGING = ".saving"
_NOTE = "snugpack.json"
_FORMAT = 1


@contextmanager
def staged(trainer: transformers.Trainer, run: Path, budget: int | None) -> Iterator[Path]:
    """Yields a folder for the stock trainer to save its checkpoint under, and then renames that into ``run``."""
    args, state, accelerator = trainer.args, trainer.state, trainer.accelerator
    staging, name = run / STAGING, f"checkpoint-{state.global_step}"
    if accelerator.is_local_main_process:
        shutil.rmtree(staging, ignore_errors=True)
    accelerator.wait_for_everyone()
    push, args.push_to_hub = args.push_to_hub, False  # an upload goes on in the background, so it waits for the rename
    try:
        yield staging
    finally:
        args.push_to_hub = push
    if state.best_global_step:
        best = run / f"checkpoint-{state.best_global_step}"
        if best.name == name or best.is_dir():
            state.best_model_checkpoint = str(best)
    if args.should_save:
        state.save_to_json(str(staging / name / "trainer_state.json"))
        (staging / name / _NOTE).write_text(json.dumps({"format": _FORMAT, "budget": budget}))
    # The first turn does it all on a shared disk; the second serves machines that have their own.
    for turn in accelerator.is_main_process, accelerator.is_local_main_process:
        accelerator.wait_for_everyone()
        if turn and (staging / name).is_dir():
            move_entries(staging, run)
    accelerator.wait_for_everyone()
    if push:
        trainer._push_from_checkpoint(str(run / name))
    if args.should_save:
        rotate_checkpoints(
            output_dir=str(run),
            save_total_limit=args.save_total_limit,
            best_model_checkpoint=state.best_model_checkpoint,
        )


def stored_budget(checkpoint: str | Path) -> int | None:
    """``None`` for a checkpoint of the stock trainer."""
    path = Path(checkpoint) / _NOTE
    if not path.exists():
        return None
    note = read_json(path)
    check_version(note["format"], _FORMAT, checkpoint)
    return note["budget"]

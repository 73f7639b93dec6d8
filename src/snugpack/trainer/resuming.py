"""Save a trainer's checkpoints, and go on from one exactly as the unbroken run would have."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import transformers
from accelerate.utils import gather_object

from snugpack.attach.model import replaced
from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.notices import say_once
from snugpack.private import trainer as private
from snugpack.run.checkpoint import (
    STATE,
    checkpoints,
    failing_together,
    first_whole,
    rotate,
    staged,
    tensor_sizes,
    up_to,
)
from snugpack.run.note import Note, Unlogged, write_note


def is_sharded(trainer: transformers.Trainer) -> bool:
    """These engines keep checkpoints of their own."""
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled


def whole_checkpoint(args: transformers.TrainingArguments, asked: str | Path | bool) -> str:
    """Return the one asked for, or the last whole one before it. The first process decides, for it has every file."""
    folder, found = Path(args.output_dir if isinstance(asked, bool) else asked).expanduser(), None
    with failing_together():
        if args.process_index == 0:
            candidates = checkpoints(folder) if asked is True else up_to(folder)
            found = first_whole(candidates, weights_only=args.save_only_model) if folder.is_dir() else None
            if found is None:
                raise SnugpackError(f"No valid checkpoint found in {folder}.")
            if args.save_only_model and not any(found.glob("rng_state*")):
                say_once(f"{found} holds weights only (save_only_model), so the optimiser starts afresh.")
    return gather_object([str(found)])[0]


def write_checkpoint(trainer: transformers.Trainer, run: Path, write_into: Callable[[Path], None], note: Note) -> None:
    """The checkpoint appears in ``run`` whole or not at all. All processes call this together."""
    args, state = trainer.args, trainer.state
    name, best = f"checkpoint-{state.global_step}", state.best_global_step
    note = replace(note, unlogged=unlogged(trainer))

    def seal(staging: Path) -> None:
        if args.should_save:
            state.save_to_json(str(staging / name / STATE))
            write_note(staging / name, replace(note, sizes=tensor_sizes(staging / name)))

    with staged(run, name, collective=is_sharded(trainer), seal=seal) as staging:
        # An upload has to wait for the rename. The stock search for the best would wait for a process that failed.
        with replaced(args, "push_to_hub", False), replaced(state, "best_global_step", None):
            write_into(staging)
        if best and (best == state.global_step or (run / f"checkpoint-{best}").is_dir()):
            state.best_model_checkpoint = str(run / f"checkpoint-{best}")
    if args.push_to_hub:
        private.push_checkpoint(trainer, run / name)
    if args.should_save:
        rotate(run / name, args.save_total_limit, state.best_model_checkpoint)


def position_in_stream(checkpoint: Path, accumulation: int) -> tuple[int, int]:
    """Return the rounds of a stream that are done, and the micro-batches of the next one.

    The stock loop would resume in the first round. But its ``epoch`` is the rounds, plus this one's share of the steps.
    """
    state = read_json(checkpoint / STATE)
    rounds = max(0, math.ceil(state["epoch"]) - 1)
    steps = math.ceil(round((state["epoch"] - rounds) * state["max_steps"], 5))
    return rounds, steps * accumulation


def unlogged(trainer: transformers.Trainer) -> Unlogged:
    """All processes call this together."""
    loss = sum(gather_object([private.unlogged_loss(trainer)])) / trainer.args.world_size
    return Unlogged(loss, private.unlogged_steps(trainer))


def mean_loss(trainer: transformers.Trainer) -> float:
    """Return the mean over all steps, those before the checkpoint too. All processes call this together."""
    losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    logged = sum(losses[step] * (step - before) for before, step in zip([0, *losses], losses, strict=False))
    return (logged + unlogged(trainer).loss) / trainer.state.global_step

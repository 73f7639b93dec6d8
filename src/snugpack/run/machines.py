"""A run on several machines, which may or may not see one disk. All processes call these together."""

import uuid
from dataclasses import replace
from pathlib import Path

from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.run.checkpoint import checkpoints, failing_together, first_whole, step_of
from snugpack.run.folder import is_used
from snugpack.run.note import Identity
from snugpack.run.start import Start


def on_every_machine(start: Start, args: TrainingArguments) -> Start:
    """Where machines have their own disks, each saves a copy of the run, and all go on from what all of them have."""
    if args.world_size == 1:
        return start
    is_apart = not _sees_first_folder(start.folder, args)
    if not any(gather_object([is_apart])):
        return start
    if args.fsdp or args.deepspeed:
        raise SnugpackError(
            f"Not every machine sees {start.folder}, and a sharded checkpoint can be read only from one folder. "
            "Put training.output_dir on a shared disk."
        )
    args.save_on_each_node = True
    own = start.checkpoint
    with failing_together():
        if is_apart and args.should_save:
            own = _own_checkpoint(start, args)
    common = min(filter(None, gather_object([own])), key=step_of, default=None)
    return start if common == start.checkpoint else replace(start, checkpoint=common, saved=common, results=None)


def check_same_data(run: Identity, args: TrainingArguments) -> None:
    if args.world_size > 1 and len(set(gather_object([run.data.content]))) > 1:
        raise SnugpackError(f"{run.data.name} does not hold the same on every machine. Copy one version to all.")


def _sees_first_folder(folder: Path, args: TrainingArguments) -> bool:
    (name,) = broadcast_object_list([f".seen-{uuid.uuid4().hex}"])
    mark, is_first = folder / name, args.process_index == 0
    try:
        with failing_together():
            if is_first:
                mark.touch()
        return gather_object([mark.exists()])[args.process_index]
    finally:
        if is_first:
            mark.unlink(missing_ok=True)


def _own_checkpoint(start: Start, args: TrainingArguments) -> Path | None:
    """A kill may have come between two machines' saves, so this one may have only an earlier checkpoint."""
    machine = f"the machine of process {args.process_index}"
    if start.new and is_used(start.folder):
        raise SnugpackError(f"{start.folder} is not empty on {machine}. Choose another training.output_dir.")
    if start.checkpoint is None:
        return None
    earlier = [one for one in checkpoints(start.checkpoint.parent) if step_of(one) <= step_of(start.checkpoint)]
    found = first_whole(earlier)
    if found is None:
        raise SnugpackError(f"There is no {start.checkpoint} on {machine}. Copy the first machine's folder there.")
    return found

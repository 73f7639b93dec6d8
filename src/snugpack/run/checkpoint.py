"""Checkpoints that appear whole or not at all, and how to tell one that has been damaged since."""

import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open

from snugpack.errors import SnugpackError
from snugpack.files import flush_to_disk, move_entries, needing_room, read_json
from snugpack.notices import say_once
from snugpack.run.note import read_note

STAGING, STATE = ".saving", "trainer_state.json"
GO_ON = " Free some space, then repeat the command with training.resume_from_checkpoint=true."
_TENSORS = (".safetensors", ".pt", ".pth", ".bin", ".distcp")
_WEIGHTS = {"weights": ("*model*.safetensors", "*/*model*.safetensors", "*_model*", "global_step*"), STATE: (STATE,)}
_PROGRESS = {
    "optimiser state": ("*optimizer*", "global_step*"),
    "scheduler state": ("scheduler.pt", "global_step*"),
    "random state": ("rng_state*",),
}
"""What a checkpoint needs, with the names under which one process, FSDP or DeepSpeed saves it."""


@contextmanager
def failing_together() -> Iterator[None]:
    """All processes enter this. If one raises a ``SnugpackError`` in it, all do, and none is left waiting."""
    faults = []
    try:
        yield
    except SnugpackError as error:
        faults = [str(error)]
    faults = gather_object(faults)
    if faults:
        raise SnugpackError(faults[0])


@contextmanager
def staged(
    folder: Path, name: str = "", *, collective: bool = False, seal: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield a folder to write in, whose entries then move into ``folder`` whole. All processes call this together.

    ``name`` is the entry to name in a message. A ``collective`` block makes processes meet, so each fails alone.
    ``seal`` may add to what is there once all have written.
    """
    state, staging = PartialState(), folder / STAGING
    try:
        with failing_together(), needing_room(folder / name, GO_ON):
            if state.is_local_main_process:
                shutil.rmtree(staging, ignore_errors=True)
        with nullcontext() if collective else failing_together(), needing_room(folder / name, GO_ON):
            staging.mkdir(parents=True, exist_ok=True)
            yield staging
        state.wait_for_everyone()
        # The first turn does it all on a shared disk; the second serves machines that have their own.
        for turn in state.is_main_process, state.is_local_main_process:
            with failing_together(), needing_room(folder / name, GO_ON):
                if turn and staging.is_dir():
                    if seal is not None:
                        seal(staging)
                    flush_to_disk(staging)
                    move_entries(staging, folder)
    except SnugpackError:
        shutil.rmtree(staging, ignore_errors=True)
        raise


def tensor_sizes(checkpoint: Path) -> dict[str, int]:
    """Return the sizes of the files that resuming reads."""
    files = (file for file in checkpoint.rglob("*") if file.suffix in _TENSORS and file.name != "training_args.bin")
    return {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in files}


def checkpoints(folder: Path) -> list[Path]:
    """Return them with the latest first."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def up_to(checkpoint: Path) -> list[Path]:
    """Return the checkpoint, and then those of its run that came before it."""
    every = checkpoints(checkpoint.parent)
    return every[every.index(checkpoint) :] if checkpoint in every else [checkpoint]


def rotate(saved: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest of those before ``saved``. The stock rotation would keep later, damaged ones in its place."""
    if not limit or limit < 0:
        return
    earlier = up_to(saved)[1:]
    others = [one for one in earlier if best is None or one != Path(best)]
    room = limit - 1 - (len(earlier) - len(others))
    for checkpoint in others[max(0, room) :]:
        shutil.rmtree(checkpoint, ignore_errors=True)


def first_whole(candidates: list[Path], *, weights_only: bool = False) -> Path | None:
    """Return the first that can be used, and say what is wrong with those before it."""
    for passed, checkpoint in enumerate(candidates):
        fault = _damage(checkpoint, weights_only)
        if not fault:
            if passed:
                say_once(f"Going on from {checkpoint}, the last one that is whole.")
            return checkpoint
        say_once(f"{checkpoint} cannot be used: {fault}.")
    return None


def _damage(checkpoint: Path, weights_only: bool) -> str | None:
    for what, patterns in (_WEIGHTS if weights_only else _WEIGHTS | _PROGRESS).items():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"it has no {what}"
    sizes = tensor_sizes(checkpoint)
    for name in [*sizes, *(file.name for file in checkpoint.glob("*.json"))]:
        if not opens(checkpoint / name):
            return f"{name} is cut short or damaged"
    for name, size in ({} if weights_only else read_note(checkpoint).sizes).items():
        if sizes.get(name) != size:
            return f"{name} is {'cut short or damaged' if name in sizes else 'missing'}"
    return None


def opens(file: Path) -> bool:
    """Each of these formats says where it ends, so this reads little of a large file."""
    try:
        if file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    archive.open(member).close()  # which reads its header
    except (SnugpackError, SafetensorError, zipfile.BadZipFile, OSError):
        return False
    return True

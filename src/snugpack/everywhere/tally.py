"""Add up what the processes of a program have saved. Each appends to one file, and the first reads it as it ends."""

import json
import os
import sys
from dataclasses import asdict, fields
from pathlib import Path

from snugpack.savings import Savings

FILE, OWNER = "SNUGPACK_RUN_TALLY", "SNUGPACK_RUN_OWNER"
"""The variables that hold the file's path, and the id of the process that reports."""


def record(savings: Savings, reasons: list[str]) -> None:
    """Note one call of a trainer, with the notices that say why it saved less."""
    if FILE in os.environ:
        with open(os.environ[FILE], "a", encoding="utf-8") as file:
            file.write(json.dumps({**asdict(savings), "reasons": reasons}) + "\n")


def report(owner: int, file: str) -> None:
    if os.getpid() != owner:  # a fork, which has inherited the call at exit
        return
    path = Path(file)
    entries = [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []
    path.unlink(missing_ok=True)
    print(_summary(entries), file=sys.stderr)


def _summary(entries: list[dict]) -> str:
    if not entries:
        return (
            "snugpack run saved no work, since no transformers.Trainer trained or evaluated. "
            "For another kind of loop, see snugpack.packed."
        )
    total = Savings(**{field.name: sum(entry[field.name] for entry in entries) for field in fields(Savings)})
    if total.packed_calls or total.without_backward:
        return total.report("snugpack run")
    reasons = list(dict.fromkeys(reason for entry in entries for reason in entry["reasons"]))
    if not reasons and total.calls:
        reasons = ["Its batches have too little padding, and share too few tokens."]
    return " ".join(["snugpack run saved no work.", *reasons]) if reasons else total.report("snugpack run")

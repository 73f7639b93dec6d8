"""Which file a recipe means, and its rows as cases."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from snugpack.data.chat.messages import read_messages, read_tools
from snugpack.data.files.find import find_source
from snugpack.data.files.row import Row, column_name
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.conversations import read_conversation
from snugpack.gist.data.records import read_record
from snugpack.gist.data.sgd import SPLITS, VARIANTS
from snugpack.notices import logger
from snugpack.settings.data import Data


def converted_file(name: str, split: str, config_name: str | None) -> Path | None:
    """The file of ``split``, if ``name`` is the converter's folder or a split in it."""
    path = Path(name).expanduser()
    folder = path.parent if path.is_file() and path.name in (f"{one}.json" for one in SPLITS) else path
    if config_name and (folder / config_name).is_dir():
        folder /= config_name
    elif match := re.match(r"[xv](\d+)(_|$)", config_name or ""):
        if (variant := f"v{match[1]}") not in VARIANTS:
            raise SnugpackError(f"data.config_name={config_name}: SGD-X has the variants x1 to x5.")
        folder = folder if folder.name == variant else folder / variant
        if not folder.is_dir():
            raise SnugpackError(
                f"data.config_name={config_name} needs the folder {folder}. "
                "Make it with `snugpack gist convert --dataset_name=sgd_x`, and give its --out as data.train."
            )
    elif (folder / VARIANTS[0]).is_dir() and not any(folder.glob("*.json")):
        raise SnugpackError(f"{folder} holds only SGD-X. Choose a variant, as in data.config_name=x5.")
    if not any((folder / f"{one}.json").is_file() for one in SPLITS):
        return None
    return folder / f"{split}.json"


def read_cases(name: str, data: Data, *, split: str, seed: int) -> list[Case]:
    """``seed`` draws the ids of tools; a converted record brings its own."""
    if data.streaming:
        raise SnugpackError("Gist samples are all checked before the first step, so data.streaming must be false.")
    own = [data.columns.messages] if data.columns.messages else []
    columns = [column_name(column) for column in own or ("messages", "conversations")]
    tools = column_name(data.columns.tools or "tools")
    cases: list[Case] = []
    silent = number = 0
    source = find_source(name, split=split, config_name=data.config_name)
    for number, row in enumerate(source.rows([*columns, tools, "instruction", "input", "output"]), 1):
        if column := next((column for column in columns if row.fields.get(column) is not None), None):
            messages = read_messages(row, row.fields[column], column)
            offered = read_tools(row, row.fields.get(tools) or row.fields.get("functions"))
            uid = row.as_text(row.fields.get("uid") or row.fields.get("id") or number)
            with _blamed(row):
                cases += read_conversation(messages, offered, uid=uid, where=row.where, seed=seed)
            silent += sum(message["role"] == "assistant" and "tool_calls" not in message for message in messages)
        elif "instruction" in row.fields:
            with _blamed(row):
                cases.append(read_record(row.fields, row.where, number))
        else:
            row.fail(
                f"gists need {columns[0]} and {tools}, or a record from `snugpack gist convert`; "
                f"this row has {', '.join(row.fields)}."
            )
    if not cases:
        raise SnugpackError(f"{name} has {number:,} rows and no tool call, so there is nothing to learn or score.")
    if silent:
        logger.info(f"{name}: {len(cases):,} calls become samples; {silent:,} assistant turns make no call.")
    return cases


@contextmanager
def _blamed(row: Row) -> Iterator[None]:
    try:
        yield
    except SnugpackError as error:
        row.fail(str(error))
    except RecursionError:
        row.fail("it is nested too deeply.")


def some(cases: Sequence[Case], count: int | None) -> list[Case]:
    """``count`` cases, in the file's order. Whole dialogues are drawn by name, so the same in SGD and SGD-X."""
    if count is None:
        return list(cases)
    chosen = set(sorted(cases, key=lambda case: _lot(_dialogue(case)))[:count])
    return [case for case in cases if case in chosen]


def held_out(cases: Sequence[Case], share: float, seed: int) -> tuple[list[Case], list[Case]]:
    """Training and evaluation cases. A dialogue's turns repeat each other, so they stay on one side."""
    names = [_dialogue(case) for case in cases]
    dialogues = sorted(set(names), key=lambda name: _lot(f"{seed} {name}"))
    held = set(dialogues[: max(1, round(share * len(dialogues)))])
    if len(held) == len(dialogues):
        raise SnugpackError(f"data.eval_share={share} leaves none of {len(dialogues):,} dialogues to train on.")
    train, rest = (
        [c for c, name in zip(cases, names, strict=True) if (name in held) == side] for side in (False, True)
    )
    return train, with_seen(rest, train)


def with_seen(cases: Sequence[Case], train: Sequence[Case]) -> list[Case]:
    services = {case.service for case in train}
    return [replace(c, seen=c.service in services) if c.seen is None and c.service else c for c in cases]


def _dialogue(case: Case) -> str:
    return case.uid.rpartition(":")[0] or case.uid


def _lot(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()

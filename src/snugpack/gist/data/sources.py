"""Which file a recipe means, and its rows as cases."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugpack.data.chat import calls
from snugpack.data.chat.messages import read_messages
from snugpack.data.fields import Fields
from snugpack.data.files.find import source_of
from snugpack.data.files.row import Row, column_name
from snugpack.data.formats import exchange_in
from snugpack.data.groups import group_column
from snugpack.data.reading import findings_for
from snugpack.data.samples import InMemory
from snugpack.data.selection import Selection
from snugpack.data.side_texts import with_side_texts
from snugpack.errors import SnugpackError
from snugpack.gist.data.case import Case
from snugpack.gist.data.conversations import called, is_learnt, read_conversation, read_question, with_tagged_calls
from snugpack.gist.data.records import read_record
from snugpack.gist.data.sgd import SPLITS, VARIANTS
from snugpack.gist.data.tools import listed, read_tools, refuse_or_skip
from snugpack.notices import logger, say_once
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

_PAPER = Gist()


def converted_file(name: str | list[str], split: str, config_name: str | None) -> Path | None:
    """The file of ``split``, if ``name`` is the converter's folder or a split in it."""
    if isinstance(name, list):
        return None
    path = Path(name).expanduser()
    folder = path.parent if path.is_file() and path.name in (f"{one}.json" for one in SPLITS) else path
    if config_name and (folder / config_name).is_dir():
        folder /= config_name
    elif match := re.match(r"[xv](\d+)(_|$)", config_name or ""):
        variant = f"v{match[1]}"
        if variant not in VARIANTS:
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


def read_cases(name: str | list[str], data: Data, *, split: str, seed: int, gist: Gist = _PAPER) -> list[Case]:
    """``seed`` draws the ids of tools; a converted record brings its own."""
    if data.streaming:
        raise SnugpackError("Gist samples are all checked before the first step, so data.streaming must be false.")
    own = [data.columns.messages] if data.columns.messages else []
    columns = [column_name(column) for column in own or ("messages", "conversations")]
    tools = column_name(data.columns.tools or "tools")
    cases: list[Case] = []
    silent = 0
    data = replace(data, train=name) if split == "train" else replace(data, eval=name, eval_share=0, split_by=None)
    source = source_of(data, split)
    findings, wanted = findings_for(source, data), [*columns, tools, "instruction", "input", "output"]
    for row in Selection(source, data, split, wanted, exchange_in(data), streaming=False).rows(findings):
        with row:
            try:
                made, without_call = _cases(row, columns, tools, findings.rows, seed, gist)
            except RecursionError:
                row.fail("it is nested too deeply.")
            is_named = "uid" in row.fields and not data.split_by  # a record's own name tells its dialogue
            together = None if is_named else group_column(row, data.split_by)
            if together:
                findings.used.add(together)
                made = [replace(case, group=row.group(together)) for case in made]
            cases += made
            silent += without_call
    if findings.bad and not (findings.skip and cases):
        raise findings.refusal()
    for notice in findings.notices():
        say_once(notice)
    if not cases:
        raise SnugpackError(
            f"{source.name} has {findings.rows:,} rows and no tool call, so there is nothing to learn or score."
        )
    if silent:
        why = "have no tool on offer, or nothing before them" if gist.keep_names else "make no call"
        why = "need no call or several" if cases[0].category and not gist.keep_names else why
        hint = "" if gist.keep_names else " A model with gist.keep_names=true takes those too."
        logger.info(f"{source.name}: {len(cases):,} samples; {silent:,} assistant turns {why}.{hint}")
    return cases


def _cases(row: Row, columns: list[str], tools: str, number: int, seed: int, gist: Gist) -> tuple[list[Case], int]:
    """A row's cases, and how many of its assistant turns give none."""
    column = next((column for column in columns if row.fields.get(column) is not None), None)
    keep_names = bool(gist.keep_names)
    if column is None and "instruction" in row.fields:
        return [read_record(row.fields, row.where, number, keep_names=keep_names)], 0
    if column is None:
        row.fail(
            f"gists need {columns[0]} and {tools}, or a record from `snugpack gist convert`; "
            f"this row has {', '.join(row.fields)}."
        )
    fields = Fields(row)
    messages = with_side_texts(fields, read_messages(row, fields.need(column), column))
    if keep_names:
        messages = [with_tagged_calls(row, message) for message in messages]
    functions = listed(calls.read_tools(row, fields.take(tools, "functions")))
    uid = row.as_text(fields.take("uid", "id") or number)
    accepted = fields.take("accepted")
    if accepted is None and all(message["role"] != "assistant" for message in messages):
        if fields.peek("category") is not None:
            row.fail('the question has no "accepted". An empty list means that no call is right.')
        row.leave_unused("a conversation without a turn of the assistant's")
    category = None if accepted is None else row.as_text(fields.take("category") or "all")
    fields.close()
    if not keep_names and accepted is None:  # the model is shown only the tool that is called
        functions = [function for function in functions if function["name"] in called(messages)]
    offered, faults = read_tools(functions, lambda name: f"{seed} {uid} {name}", keep_names=keep_names)
    refuse_or_skip(faults, skip=gist.bad_tools == "skip")
    about: dict[str, Any] = {"uid": uid, "where": row.where, "keep_names": keep_names}
    if accepted is not None:
        cases = list(read_question(messages, offered, row.parsed(accepted, "accepted"), category=category, **about))
        return cases, not cases
    cases = list(read_conversation(messages, offered, **about))
    turns = [message for message in messages if is_learnt(message)]
    return cases, len(turns) - len(cases) if keep_names else sum("tool_calls" not in turn for turn in turns)


def some(cases: Sequence[Case], count: int | None) -> list[Case]:
    """``count`` cases, in the file's order. Whole dialogues are drawn by name, so the same in SGD and SGD-X."""
    if count is None:
        return list(cases)
    chosen = set(sorted(cases, key=lambda case: _lot(_dialogue(case)))[:count])
    return [case for case in cases if case in chosen]


class Cases(InMemory[Case]):
    """A dialogue's turns repeat each other, so they are held out together, and count as one."""

    counted_as = "dialogues"

    def where(self, index: int) -> str:
        return self.rows[index].where

    def groups(self, split_by: str | None = None) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(self._group_names())}
        return np.array([numbers[_group(case)] for case in self.rows])

    def shuffled(self, groups: np.ndarray, seed: int) -> np.ndarray:
        """The order follows the dialogues' names, so it is the same in SGD and SGD-X."""
        names = self._group_names()
        return np.array(sorted(groups, key=lambda group: _lot(f"{seed} {names[group]}")))

    def _group_names(self) -> list[str]:
        return list(dict.fromkeys(map(_group, self.rows)))


def with_seen(cases: Sequence[Case], train: Sequence[Case]) -> list[Case]:
    services = {case.service for case in train}
    return [replace(c, seen=c.service in services) if c.seen is None and c.service else c for c in cases]


def _group(case: Case) -> str:
    return _dialogue(case) if case.group is None else str(case.group)


def _dialogue(case: Case) -> str:
    return case.uid.rpartition(":")[0] or case.uid


def _lot(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()

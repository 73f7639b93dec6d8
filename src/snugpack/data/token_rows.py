"""A file's row that is already tokenised."""

from dataclasses import replace

import numpy as np

from snugpack.data.fields import EMPTY, Fields
from snugpack.data.files.row import column_name
from snugpack.data.parser import LABELS, MASKS, Parser
from snugpack.errors import SnugpackError
from snugpack.plan.sample import TYPES, TokenPath
from snugpack.settings.data import Data

_CANNOT = {
    "loss_mask": "Call it completion_mask if it has a 1 at each token to learn, or remove it.",
    "shift_labels": "Give labels that are not shifted.",
    "pixel_values": "Give chats with their images, not tokens.",
}


def read_tokens(fields: Fields, data: Data, parser: Parser) -> list[TokenPath]:
    row = fields.row
    known = ["attention_mask", "position_ids", "seq_lengths", *(name for name in TYPES if name in parser.model_inputs)]
    if parser.token_labels:
        known += [*MASKS, next((name for name in LABELS[:2] if fields.values.get(name) not in EMPTY), "labels")]
    if fields.values.get("seq_lengths") not in EMPTY:  # our own packs say where their samples came from
        known.append("rows")
        fields.take("files")
    names = {name: name for name in known if fields.values.get(name) not in EMPTY}
    names["input_ids"] = column_name(data.columns.input_ids or "input_ids")
    if data.columns.labels and parser.token_labels:
        names["labels"] = column_name(data.columns.labels)
    columns = {}
    for role, name in names.items():
        values = row.parsed(fields.need(name), name)
        if not isinstance(values, list) or set(map(type, values)) - {int} or max(map(abs, values), default=0) >> 31:
            row.fail(f"{name} must be a list of whole numbers, each a token id or a count.")
        columns[role] = np.array(values, dtype=np.int64)
    for name in _CANNOT.keys() & fields.rest().keys() if parser.causal else ():
        row.fail(f"the column {name} cannot be used, and without it the wrong thing would be trained. {_CANNOT[name]}")
    if np.any(columns.get("attention_mask", 0) > 1) and not columns.keys() & {"position_ids", "seq_lengths"}:
        row.fail("attention_mask numbers the samples of a pack. Give their seq_lengths or position_ids beside it.")
    try:
        paths = [path for sample in replace(parser, as_stock=False)(columns) for path in sample.paths]
    except SnugpackError as error:
        row.fail(str(error))
    if not len(paths[0]):
        row.fail("input_ids is empty.")
    return paths

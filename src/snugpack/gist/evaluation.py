"""Score a checkpoint: each process decodes its share of the batches from compressed documentation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object

from snugpack.gist.cache import Compressed
from snugpack.gist.decoding import Decoder
from snugpack.gist.layout import Prefix
from snugpack.gist.prefill import Request
from snugpack.gist.samples import GistObjective, Row, Rows
from snugpack.gist.scores import judge, summarise
from snugpack.objectives.protocol import Step
from snugpack.objectives.text import default_budget
from snugpack.settings.packing import Packing


def evaluate(
    decoder: Decoder,
    rows: Rows,
    *,
    batch_size: int,
    most: int,
    process: int = 0,
    processes: int = 1,
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores, and one prediction for each row. Batches are the same for any number of processes."""
    objective = GistObjective(Packing(), decoder.layout)
    objective.prepare(decoder.model)
    starts = range(0, len(rows), batch_size)[process::processes]
    batches = [rows[start : start + batch_size] for start in starts]
    results = []
    for start, batch, answers in zip(starts, batches, decode(decoder, batches, most), strict=True):
        cases = rows.cases[start : start + batch_size]
        lines = [judge(case, decoder.layout.spelling.text(a)) for case, a in zip(cases, answers, strict=True)]
        results.append((start, lines, len(batch) * _answer_loss(objective, decoder.model, batch)))
        advance(len(batch) * processes)
    results = sorted(gather_object(results), key=lambda result: result[0])
    lines = [line for _, some, _ in results for line in some]
    loss = sum(share for _, _, share in results) / len(rows)
    return summarise(lines) | {"answer_loss": loss} | compression(rows), lines


def decode(decoder: Decoder, batches: Sequence[Sequence[Row]], most: int) -> Iterator[list[list[int]]]:
    """A documentation is compressed once for all the neighbouring rows that have it."""
    held: dict[Prefix, Compressed] = {}
    for batch in batches:
        held = {p: held.get(p) or decoder.compress(p) for p in dict.fromkeys(row.prefix for row in batch)}
        yield decoder.write([Request(held[row.prefix], row.dialogue) for row in batch], most)


def compression(rows: Sequence[Row]) -> dict[str, float | None]:
    """Tokens of documentation for each gist that is always seen, and for each that is stored."""
    text = sum(row.prefix.text_tokens for row in rows)
    always = sum(row.prefix.owners.count(None) for row in rows)
    stored = sum(len(row.prefix.owners) for row in rows)
    return {
        "compression_per_slot_gist": text / always if always else None,
        "compression_per_stored_gist": text / stored if stored else None,
    }


@torch.no_grad()
def _answer_loss(objective: GistObjective, model: Any, batch: Sequence[Row]) -> float:
    budget = default_budget(objective.device, max(row.length for row in batch))
    passes = objective.plan(Step(samples=batch, budget=budget, training=False)).passes
    with objective.attached(model):
        return float(sum(objective.run(model, one).loss for one in passes))

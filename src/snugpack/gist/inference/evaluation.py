"""Score a checkpoint: each process decodes its share of the batches from compressed documentation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accelerate.utils import gather_object

from snugpack.gist.formatter import Prefix
from snugpack.gist.inference.cache import Compressed, offered
from snugpack.gist.inference.decoding import Decoder, DecodingBatch
from snugpack.gist.inference.prefill import Request
from snugpack.gist.inference.scores import judge, summarise
from snugpack.gist.training import TokenizedCase, TokenizedCases


def evaluate(
    decoder: Decoder,
    rows: TokenizedCases,
    *,
    batch_size: int,
    max_new_tokens: int,
    constrain: bool = False,
    process: int = 0,
    processes: int = 1,
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores, and one prediction for each row. Batches are the same for any number of processes."""
    tokenized, every_case = list(rows), rows.cases
    starts = range(0, len(rows), batch_size)[process::processes]
    batches = [tokenized[start : start + batch_size] for start in starts]
    results = []
    for start, requests in zip(starts, requests_of(decoder, batches), strict=True):
        batch = DecodingBatch(decoder, requests)
        cases = every_case[start : start + batch_size]
        offers = [[tool.signature for tool in case.tools] for case in cases if constrain]
        choose = decoder.formatter.scheme.keep_names
        constraints = [one for some in offers for one in decoder.grammars.constraints(some, 1, choose=choose)]
        texts = map(decoder.formatter.spelling.text, decoder.finish(batch, max_new_tokens, constraints))
        lines = [judge(case, text, constrained=constrain) for case, text in zip(cases, texts, strict=True)]
        results.append((start, lines, sum(batch.losses)))
        advance(len(requests) * processes)
    results = sorted(gather_object(results), key=lambda result: result[0])
    lines = [line for _, some, _ in results for line in some]
    loss = sum(share for _, _, share in results) / len(rows)
    return summarise(lines) | {"answer_loss": loss} | compression(rows), lines


def requests_of(decoder: Decoder, batches: Sequence[Sequence[TokenizedCase]]) -> Iterator[list[Request]]:
    """A documentation is compressed once for all the neighbouring rows that have it."""
    held: dict[Prefix, Compressed] = {}
    for batch in batches:
        offers = {row.prefix: row.prefix.parts or (row.prefix,) for row in batch}
        wanted = dict.fromkeys(part for parts in offers.values() for part in parts)
        new = [prefix for prefix in wanted if prefix not in held]
        held = {p: one for p, one in held.items() if p in wanted} | dict(zip(new, decoder.compress(new), strict=True))
        whole = {prefix: offered([held[part] for part in parts]) for prefix, parts in offers.items()}
        yield [Request(whole[row.prefix], row.dialogue, row.answer) for row in batch]


def compression(rows: TokenizedCases) -> dict[str, float | None]:
    """Tokens of documentation for each gist that is always seen, and for each that is stored."""
    text = sum(row.prefix.text_tokens for row in rows)
    always = sum(row.prefix.owners.count(None) for row in rows)
    stored = sum(len(row.prefix.owners) for row in rows)
    return {
        "compression_per_slot_gist": text / always if always else None,
        "compression_per_stored_gist": text / stored if stored else None,
    }

"""Many tools on offer: gists with names against the same model with the cache of the tools' JSON kept.

The model is SmolLM2-135M. Eight of BFCL's right answers are replayed through the decoding loop, so it is not trained.

python -m benchmarks.gist_tools [--tools 100]
"""

import argparse
import json
import sys
import time
from typing import Any

import torch
import transformers

from benchmarks import harness
from benchmarks.gist_decoding import MOST, Replay
from snugpack.gist.data.case import Case
from snugpack.gist.data.sources import read_cases
from snugpack.gist.embeddings import add_rows
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.cache import Compressed, offered, states_of
from snugpack.gist.inference.decoding import Decoder
from snugpack.gist.inference.prefill import Request
from snugpack.gist.scheme import add_scheme
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

REQUESTS, ROOM = 8, 192
ROUNDS = 3  # with and without constraints, which differ by less than two runs of either do


def questions(count: int) -> list[tuple[Case, Any]]:
    """The first questions with one tool each, no name twice, and those tools' JSON."""
    path = harness.data_file("bfcl.jsonl")
    cases = read_cases(str(path), Data(), split="eval", seed=0, gist=Gist(keep_names=True))
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    found: dict[str, tuple[Case, Any]] = {}
    for case, row in zip(cases, rows, strict=True):
        if len(case.tools) == len(case.calls) == 1:
            found.setdefault(case.calls[0].name, (case, row["tools"][0]))
    return list(found.values())[:count]


def decode(decoder: Decoder, kept: Compressed, cases: list[Case], signatures: Any = None) -> tuple[float, float]:
    """Seconds for the requests together, their grammar included, and the bytes of a whole request's cache."""
    formatter = decoder.formatter
    asked = formatter.dialogues([case.dialogue for case in cases[:REQUESTS]])
    answers = formatter.answers([case.answer for case in cases[:REQUESTS]])
    started = time.perf_counter()
    constraints = decoder.grammars.constraints(signatures, REQUESTS, choose=True) if signatures else ()
    batch = Replay(decoder, [Request(kept, *pair) for pair in zip(asked, answers, strict=True)])
    written = decoder.finish(batch, MOST, constraints)
    seconds = time.perf_counter() - started
    assert written == [answer[:-1].tolist() for answer in answers]
    tokens = len(kept.owners) + sum(map(len, [*asked, *answers])) / REQUESTS
    return seconds, tokens * kept.nbytes / len(kept.owners)


def report(name: str, seconds: float, size: float) -> None:
    print(f"  {name:28}{seconds:6.1f} s{size / 1e6:7.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", type=int, default=100)
    cases, definitions = map(list, zip(*questions(parser.parse_args().tools), strict=True))
    tokenizer = harness.smol_tokenizer()
    formatter = Formatter(tokenizer, add_scheme(tokenizer, Gist(keep_names=True)))
    model = transformers.AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32).eval()
    add_rows(model, formatter.scheme, tokenizer)
    decoder = Decoder(model, formatter, model.config.max_position_embeddings)
    assert decoder.grammars  # made once for a model
    compressed = decoder.compress(formatter.prefixes([case.tool.documentation for case in cases]))
    texts = formatter.encode([json.dumps(definitions[:count]) for count in range(1, len(cases) + 1)])
    fitting = sum(len(text) + ROOM <= decoder.limit for text in texts)

    print(f"{fitting} tools, {len(texts[fitting - 1]):,} tokens of JSON")
    with torch.inference_mode():
        cache = model(torch.from_numpy(texts[fitting - 1])[None], use_cache=True, logits_to_keep=1).past_key_values
    length = cache.get_seq_length()
    report("JSON", *(full := decode(decoder, Compressed(states_of(cache), (None,) * length, (), length), cases)))
    signatures = [case.tool.signature for case in cases]
    report("gists, constrained", *(ours := decode(decoder, offered(compressed[:fitting]), cases, signatures[:fitting])))
    outcomes = [harness.judge("smaller", full[1] / ours[1], 5), harness.judge("faster", full[0] / ours[0], 2)]

    print(f"{len(cases)} tools, {len(texts[-1]):,} tokens of JSON")
    rounds = [[decode(decoder, offered(compressed), cases, some) for some in (signatures, None)] for _ in range(ROUNDS)]
    ours, free = map(min, zip(*rounds, strict=True))
    report("gists, constrained", *ours)
    report("gists, free", *free)
    outcomes.append(harness.judge("time with constraints", ours[0] / free[0], 1.1, at_most=True))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

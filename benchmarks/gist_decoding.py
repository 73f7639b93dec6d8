"""Decoding from compressed documentation: batches against one at a time, cache bytes, and time to the first token.

    python -m benchmarks.gist_decoding batch CHECKPOINT FOLDER/dev.json
    python -m benchmarks.gist_decoding request CHECKPOINT FOLDER/dev.json

CHECKPOINT was trained in the mode hd, without gist.keep_names.
"""

import argparse
import sys
import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks import harness
from snugpack.gist.data.sources import read_cases, some
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.decoding import Decoder, DecodingBatch
from snugpack.gist.inference.evaluation import compression, requests_of
from snugpack.gist.inference.model import load_checkpoint
from snugpack.gist.inference.prefill import Request
from snugpack.gist.training import TokenizedCases, find_limit
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model

BATCH, MOST = 32, 128


class Replay(DecodingBatch):
    """Computes all logits, then picks the right answer's token. Answers so have their real lengths with any model."""

    def __init__(self, decoder, requests):
        super().__init__(decoder, [replace(request, target=None) for request in requests])
        self.left = [request.target.tolist() for request in requests]
        self.choose()

    @torch.inference_mode()
    def choose(self):
        self.logits[range(len(self.left)), [left.pop(0) if left else 0 for left in self.left]] = torch.inf

    def feed(self, tokens):
        super().feed(tokens)
        self.choose()

    def keep(self, places):
        super().keep(places)
        self.left = [self.left[place] for place in places]


def race(decoder, rows, own):
    """Compression is timed too, and at either size a documentation is compressed once."""
    seconds, answers = {}, {}
    for size in BATCH, 1:
        start, answers[size] = time.perf_counter(), []
        for requests in requests_of(decoder, [rows[n : n + size] for n in range(0, len(rows), size)]):
            batch = (
                DecodingBatch(decoder, [replace(r, target=None) for r in requests])
                if own
                else Replay(decoder, requests)
            )
            answers[size] += decoder.finish(batch, MOST)
        seconds[size] = (time.perf_counter() - start) / len(rows)
        print(
            f"Batch {size}: {seconds[size]:.3f} s a sample, {np.mean([len(a) for a in answers[size]]):.0f} tokens each"
        )
    if answers[1] != answers[BATCH] and decoder.model.dtype == torch.float32:
        sys.exit("Batched answers differ from single ones.")
    return harness.judge("Speed-up", seconds[1] / seconds[BATCH], 4)


def cache_bytes(decoder, rows, plain):
    (compressed,) = decoder.compress([rows[0].prefix])
    each = compressed.nbytes / len(compressed.owners) / 1e6
    for name, some_rows in ("uncompressed", plain), ("compressed", rows):
        kept = np.mean([len(row.prefix.kept) for row in some_rows])
        rest = np.mean([len(row.dialogue) + len(row.answer) for row in some_rows])
        print(f"MB {name}: {kept * each:.2f} for the documentation, {(kept + rest) * each:.2f} for the whole request")
    print(compression(rows))


@torch.inference_mode()
def first_token(decoder, pairs):
    model, times = decoder.model, {}
    for row, plain in pairs:
        whole, gists = decoder.compress([plain.prefix, row.prefix])
        tokens = torch.from_numpy(np.append(plain.prefix.tokens, plain.dialogue))[None].to(model.device)
        for name, request in [
            ("uncompressed, the stock model reads everything", None),
            ("uncompressed, the documentation's cache is kept", Request(whole, plain.dialogue)),
            ("compressed, the gists are kept", Request(gists, row.dialogue)),
            ("compressed on the spot", row),
        ]:
            start = time.perf_counter()
            ready = Request(decoder.compress([row.prefix])[0], row.dialogue) if request is row else request
            logits = DecodingBatch(decoder, [ready]).logits if ready else model(tokens, logits_to_keep=1).logits
            logits.argmax().item()
            times.setdefault(name, []).append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"First token, {name}: {1000 * np.mean(seconds):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["batch", "request"])
    parser.add_argument("checkpoint")
    parser.add_argument("file")
    parser.add_argument("--samples", type=int, default=BATCH)
    parser.add_argument("--unrelated", action="store_true", help="turns at random, instead of whole dialogues")
    parser.add_argument("--own-answers", action="store_true", help="let the model write, instead of replaying targets")
    options = parser.parse_args()
    model, formatter = load_checkpoint(Model(name=options.checkpoint), Gist(mode="hd"))
    limit = find_limit(model.config)
    decoder = Decoder(model, formatter, limit.tokens)
    cases = some(read_cases(options.file, Data(), split="eval", seed=0), 2048)
    rows, plain = (
        TokenizedCases(cases, Formatter(formatter.tokenizer, replace(formatter.scheme, mode=m)), limit)
        for m in ("hd", "off")
    )
    drawn = np.random.default_rng(0).permutation(len(rows))[: options.samples]
    if options.measure == "request":
        cache_bytes(decoder, rows, plain)
        first_token(decoder, [(rows[index], plain[index]) for index in drawn[:8]])
        return
    chosen = (
        [rows[index] for index in drawn]
        if options.unrelated
        else TokenizedCases(some(cases, options.samples), formatter, limit)
    )
    sys.exit(not race(decoder, chosen, options.own_answers))


if __name__ == "__main__":
    main()

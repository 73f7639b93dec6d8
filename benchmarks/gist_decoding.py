"""Decoding from compressed documentation: batches against one at a time, cache bytes, and time to the first token.

    python benchmarks/gist_decoding.py CHECKPOINT FOLDER/dev.json

CHECKPOINT was trained in the mode hd, as the folder `hd` that gist_accuracy.py leaves.
"""

import argparse
import sys
import time
from dataclasses import replace

import harness
import numpy as np
import torch

from snugpack.gist.decoding import Batch, Decoder
from snugpack.gist.evaluation import compression, requests_of
from snugpack.gist.layout import Layout
from snugpack.gist.model import load_checkpoint
from snugpack.gist.prefill import Request
from snugpack.gist.samples import Rows, find_limit
from snugpack.gist.sources import read_cases, some
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model

BATCH, MOST = 32, 128


def decode(decoder, rows, size):
    """Seconds and answers. Compression is included, and at either size a documentation is compressed once."""
    start = time.perf_counter()
    batches = requests_of(decoder, [rows[n : n + size] for n in range(0, len(rows), size)])
    answers = [a for batch in batches for a in decoder.write([replace(one, target=None) for one in batch], MOST)]
    return time.perf_counter() - start, answers


def race(name, decoder, rows):
    (single, expected), (batched, answers) = (decode(decoder, rows, size) for size in (1, BATCH))
    same = sum(a == b for a, b in zip(expected, answers, strict=True))
    print(f"{name}: {len(rows)} samples, {np.mean([len(a) for a in answers]):.0f} tokens an answer, {same} the same")
    print(f"  seconds a sample: {single / len(rows):.3f} one at a time, {batched / len(rows):.3f} at batch {BATCH}")
    if same < len(rows) and decoder.model.dtype == torch.float32:
        sys.exit("Batched answers differ from single ones.")
    return harness.judge("Speed-up", single / batched, 4)


def cache_bytes(decoder, rows, plain):
    compressed = decoder.compress(rows[0].prefix)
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
        whole, gists = decoder.compress(plain.prefix), decoder.compress(row.prefix)
        tokens = torch.from_numpy(np.append(plain.prefix.tokens, plain.dialogue))[None].to(model.device)
        for name, request in [
            ("uncompressed, the stock model reads everything", None),
            ("uncompressed, the documentation's cache is kept", Request(whole, plain.dialogue)),
            ("compressed, the gists are kept", Request(gists, row.dialogue)),
            ("compressed on the spot", row),
        ]:
            start = time.perf_counter()
            ready = Request(decoder.compress(row.prefix), row.dialogue) if request is row else request
            logits = Batch(decoder, [ready]).logits if ready else model(tokens, logits_to_keep=1).logits
            logits.argmax().item()
            times.setdefault(name, []).append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"First token, {name}: {1000 * np.mean(seconds):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("file")
    parser.add_argument("--samples", type=int, default=BATCH)
    options = parser.parse_args()
    model, layout = load_checkpoint(Model(name=options.checkpoint), Gist(mode="hd"))
    limit = find_limit(model.config)
    decoder = Decoder(model, layout, limit.tokens)
    cases = some(read_cases(options.file, Data(), split="eval", seed=0), 2048)
    rows, plain = (Rows(cases, Layout(layout.tokenizer, replace(layout.scheme, mode=m)), limit) for m in ("hd", "off"))
    drawn = np.random.default_rng(0).permutation(len(rows))[: options.samples]
    cache_bytes(decoder, rows, plain)
    first_token(decoder, [(rows[index], plain[index]) for index in drawn[:8]])
    met = race("Whole dialogues, as `gist eval` takes them", decoder, Rows(some(cases, options.samples), layout, limit))
    race("Unrelated turns, which share nothing", decoder, [rows[index] for index in drawn])
    sys.exit(not met)


if __name__ == "__main__":
    main()

"""Reading and tokenising 100,000 and 1,000,000 rows: time should grow in proportion, and memory stay under 2 GB.

python -m benchmarks.data_scale
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks import harness
from snugpack.data.causal_reading import CausalReading
from snugpack.data.tokens import ExampleTokenizer
from snugpack.settings.data import Data


def load(path: Path) -> tuple[float, float, int]:
    """Seconds to tokenise, seconds to open again from the cache, and the whole process's peak memory."""
    harness.peak_resident()  # where the system keeps no peak, this starts the watch
    tokenizer, seconds = harness.smol_tokenizer(), []
    for _ in range(2):
        started = time.perf_counter()
        rows = CausalReading(Data(train=str(path)), ExampleTokenizer(tokenizer, len(tokenizer))).store()
        assert rows.lengths.min() > 0
        seconds.append(time.perf_counter() - started)
    return seconds[0], seconds[1], harness.peak_resident()


def main() -> None:
    source = [json.loads(line) for line in harness.data_file("replies.jsonl").read_text(encoding="utf-8").splitlines()]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNUGPACK_CACHE"] = folder
        for count in 100_000, 1_000_000:
            path = Path(folder, f"{count}.jsonl")
            with path.open("w") as stream:
                for number, row in enumerate(islice(cycle(source), count)):  # numbered, so that no two are the same
                    print(json.dumps({**row, "prompt": f"{number}. {row['prompt']}"}), file=stream)
            results.append(harness.isolated(partial(load, path)))
            print(
                "{:,} rows: {:.1f} s, from the cache {:.1f} s, {:,.0f} MB".format(
                    count, *results[-1][:2], results[-1][2] / 1e6
                )
            )
    outcomes = [
        harness.judge("time for ten times the rows", results[1][0] / results[0][0], 12, at_most=True),
        harness.judge("peak resident GB", results[1][2] / 1e9, 2, at_most=True),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

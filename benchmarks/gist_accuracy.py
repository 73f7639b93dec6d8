"""What the gists contribute: SmolLM2-135M trained three ways on the same samples and steps, and scored on four sets.

    python -m benchmarks.gist_accuracy --out runs/accuracy [KEY=VALUE ...]

It runs the commands that a user would. Work that is already in --out is kept, so a run that was stopped goes on.
"""

import argparse
import json
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness

RECIPE = Path(__file__).parents[1] / "recipes" / "gist-tools.yaml"
ARMS = {"hd": "gists with names", "blind": "names, descriptions deleted", "off": "the full text"}
FILES = {  # what the converter is given, and which of its files is taken
    "train": (["--other_functions=2", "--no_calls", "--meaningless_names=0.3"], "train.json"),
    "SGD dev": ([], "dev.json"),
    "SGD-X v5": (["--dataset_name=sgd_x"], "v5/dev.json"),
    "meaningless names": (["--meaningless_names=1"], "dev.json"),
}
LONGEST = 260  # characters of dialogue


def snugpack(result: Path, *words: Any) -> dict[str, Any]:
    if not result.exists():
        command = [sys.executable, "-m", "snugpack", *map(str, words), "--json"]
        result.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return json.loads(result.read_text())


def write_samples(out: Path, train: int, score: int) -> None:
    """The short turns of dialogues drawn at random, the same in each wording of dev."""
    with tempfile.TemporaryDirectory() as name, tarfile.open(harness.data_file("sgd.tar.xz")) as tar:
        tar.extractall(name, filter="data")
        for title, (flags, file) in FILES.items():
            folder = Path(name, title)
            snugpack(
                Path(name, f"{title}.json"), "gist", "convert", f"{name}/sgd", "--out", folder, "--use_index", *flags
            )
            records = [one for one in json.loads((folder / file).read_text("utf-8")) if len(one["input"]) <= LONGEST]
            records.sort(key=lambda record: random.Random(record["dialogue_id"]).random())
            (out / f"{title}.json").write_text(json.dumps(records[: train if title == "train" else score]))


def cell(accuracy: float, interval: list[float]) -> str:
    return f"{accuracy:.3f} ({interval[0]:.2f} to {interval[1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train", type=int, default=4800, help="samples to train on")
    parser.add_argument("--score", type=int, default=200, help="samples to score in each set")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    settings, note = json.dumps([options.train, options.score, options.overrides]), out / "settings.json"
    if not note.exists():
        write_samples(out, options.train, options.score)
        note.write_text(settings)
    if note.read_text() != settings:
        sys.exit(f"{out} holds a run with other settings. Choose another --out.")
    sets = {title: out / f"{title}.json" for title in FILES if title != "train"} | {
        "BFCL": harness.data_file("bfcl.jsonl")
    }
    table: dict[str, list[str]] = {}
    right = {}
    for mode in ARMS:
        words = [RECIPE, f"gist.mode={mode}", f"training.output_dir={out / mode}", f"data.train={out}/train.json"]
        snugpack(out / f"{mode}.json", "train", *words, *options.overrides, "training.resume_from_checkpoint=true")
        for title, file in sets.items():
            chosen = [f"data.eval={file}", f"gist.eval_samples={options.score}", *options.overrides]
            scores = snugpack(out / f"{mode}, {title}.json", "gist", "eval", *words, *chosen)
            right[mode, title] = scores["joint_goal_accuracy"]
            table.setdefault(title, []).append(cell(right[mode, title], scores["joint_goal_interval"]))
            for one in scores["categories"] or []:
                table.setdefault(f"{title}, {one['category']}", []).append(cell(one["accuracy"], one["interval"]))
    print(f"| Samples | {' | '.join(ARMS.values())} |\n|---|--:|--:|--:|")
    print("\n".join(f"| {title} | {' | '.join(cells)} |" for title, cells in table.items()))
    meaningless = right["hd", "meaningless names"] - right["blind", "meaningless names"]
    outcomes = [
        harness.judge("SGD dev", right["hd", "SGD dev"], 0.7),
        harness.judge("behind the full text", right["off", "SGD dev"] - right["hd", "SGD dev"], 0.03, at_most=True),
        harness.judge("ahead of no descriptions, where names are meaningless", meaningless, 0.2),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

"""What the gists contribute: SmolLM2-135M trained three ways on the same samples and steps, and scored on five sets.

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
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.stats import bootstrap

from benchmarks import harness

RECIPE = Path(__file__).parents[1] / "recipes" / "gist-tools.yaml"
ARMS = {"hd": "Gists with names", "blind": "Names, descriptions deleted", "off": "The full text"}
TRAIN = ["--no_calls", "--meaningless_names=0.4"]
SETS = {  # what the converter is given, and which of its files is taken
    "SGD dev": ([], "dev.json"),
    "SGD-X v5": (["--dataset_name=sgd_x"], "v5/dev.json"),
    "Meaningless names": (["--meaningless_names=1"], "dev.json"),
    "Among other tools": (["--other_functions=12"], "dev.json"),
}
LONGEST = 260  # characters of dialogue

Json = dict[str, Any]


def snugpack(result: Path, *words: Any) -> Json:
    if not result.exists():
        command = [sys.executable, "-m", "snugpack", *map(str, words), "--json"]
        with result.with_suffix(".log").open("a") as log:
            done = subprocess.run(command, check=False, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            sys.exit(Path(log.name).read_text()[-2000:])
        result.write_bytes(done.stdout)
    return json.loads(result.read_text())


def short_turns(sgd: Path, flags: list[str], file: str) -> list[Json]:
    with tempfile.TemporaryDirectory() as name:
        snugpack(Path(name, "counts.json"), "gist", "convert", sgd, "--out", name, "--use_index", *flags)
        return [one for one in json.loads(Path(name, file).read_text("utf-8")) if len(one["input"]) <= LONGEST]


def write_samples(options: argparse.Namespace) -> None:
    """To train on, the first draws, which hold every service. To score, the same turns in each wording of dev."""
    out = options.out
    draws = [f"--other_functions={options.others}", f"--dialogues_per_draw={options.per_draw}"]
    with tempfile.TemporaryDirectory() as name, tarfile.open(harness.data_file("sgd.tar.xz")) as tar:
        tar.extractall(name, filter="data")
        sgd = Path(name, "sgd")
        records = sorted(short_turns(sgd, TRAIN + draws, "train.json"), key=itemgetter("draw"))
        for number in range(options.rounds):
            part = records[number * options.train :][: options.train]
            (out / f"train-{number + 1}.json").write_text(json.dumps(part))
        for file in (sgd / "train").glob("dialogues_*.json"):
            file.unlink()
        for title, (flags, file) in SETS.items():
            records = short_turns(sgd, [*flags, "--dialogues_per_draw=128"], file)  # few documentations to compress
            chosen = set(random.Random(0).sample([record["uid"] for record in records], options.score))
            (out / f"{title}.json").write_text(json.dumps([one for one in records if one["uid"] in chosen]))


def run_arm(options: argparse.Namespace, mode: str) -> dict[str, Json]:
    """The scores on each set, and under ``right`` whether each sample was."""
    out = options.out
    words = [RECIPE, f"gist.mode={mode}", *options.overrides]
    words += [] if mode == "hd" else ["gist.reconstruct=0"]  # the controls have no description in a gist
    for number in range(1, options.rounds + 1):
        folder = out / f"{mode}-{number}"
        run = [f"data.train={out}/train-{number}.json", f"training.output_dir={folder}"]
        snugpack(folder.with_suffix(".json"), "train", *words, *run, "training.resume_from_checkpoint=true")
        words.append(f"model.name={folder}")
    scores = {}
    for title, file in ({t: out / f"{t}.json" for t in SETS} | {"BFCL": harness.data_file("bfcl.jsonl")}).items():
        lines = out / f"{mode}, {title}.jsonl"
        chosen = [f"data.eval={file}", f"gist.eval_samples={options.score}", f"gist.predictions={lines}"]
        found = snugpack(lines.with_suffix(".json"), "gist", "eval", *words, *chosen)
        scores[title] = found | {"right": [json.loads(line)["correct"] for line in lines.read_bytes().splitlines()]}
    return scores


def cell(share: float, interval: Any) -> str:
    return f"{share:.3f} ({interval[0]:.2f} to {interval[1]:.2f})"


def lead(ahead: Json, behind: Json) -> float:
    """Also prints its interval at 95%, from a bootstrap over the samples that both have answered."""
    gains = np.array(ahead["right"], dtype=float) - behind["right"]
    found = bootstrap([gains], np.mean, method="percentile", random_state=0)
    print(f"Difference: {cell(gains.mean(), found.confidence_interval)}")
    return float(gains.mean())


def print_table(arms: dict[str, dict[str, Json]]) -> None:
    table: dict[str, list[str]] = {}
    for sets in arms.values():
        for title, scores in sets.items():
            table.setdefault(title, []).append(cell(scores["joint_goal_accuracy"], scores["joint_goal_interval"]))
            for one in scores["categories"] or []:
                name = f"{title}, {one['category']} ({one['samples']})"
                table.setdefault(name, []).append(cell(one["accuracy"], one["interval"]))
    print(f"| Samples | {' | '.join(ARMS.values())} |\n|---|--:|--:|--:|")
    print("\n".join(f"| {title} | {' | '.join(cells)} |" for title, cells in table.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train", type=int, default=2400, help="samples to train on in each round")
    parser.add_argument("--rounds", type=int, default=2, help="runs of the recipe, each from the last one's weights")
    parser.add_argument("--others", type=int, default=4, help="the most other functions on offer in training")
    parser.add_argument("--per-draw", type=int, default=3, help="dialogues of a service that share documentation")
    parser.add_argument("--score", type=int, default=200, help="samples to score in each set")
    parser.add_argument("--jobs", type=int, default=1, help="arms that run at once, with 6 GB each")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.per_draw < 2:
        parser.error("--per-draw must be 2 or more: the samples are taken draw by draw")
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    chosen = {name: value for name, value in vars(options).items() if name not in ("out", "jobs")}
    settings = json.dumps(chosen | {"recipe": yaml.safe_load(RECIPE.read_text())})
    note = out / "settings.json"
    if not note.exists():
        write_samples(options)
        note.write_text(settings)
    if note.read_text() != settings:
        sys.exit(f"{out} holds a run with other settings. Choose another --out.")
    with ThreadPoolExecutor(options.jobs) as pool:
        arms = dict(zip(ARMS, pool.map(partial(run_arm, options), ARMS), strict=True))
    print_table(arms)
    dev, meaningless = ({mode: arms[mode][title] for mode in ARMS} for title in ("SGD dev", "Meaningless names"))
    outcomes = [
        harness.judge("SGD dev", dev["hd"]["joint_goal_accuracy"], 0.7),
        harness.judge("behind the full text", lead(dev["off"], dev["hd"]), 0.03, at_most=True),
        harness.judge("ahead of no descriptions", lead(meaningless["hd"], meaningless["blind"]), 0.2),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

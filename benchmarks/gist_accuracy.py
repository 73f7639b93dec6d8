"""What the gists contribute: SmolLM2-135M trained three ways on the same samples and steps, on SGD and then on tools.

    python -m benchmarks.gist_accuracy --out runs/accuracy [KEY=VALUE ...]

It runs the commands that a user would. Work that is already in --out is kept, so a run that was stopped goes on.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.stats import bootstrap

from benchmarks import harness
from benchmarks.gist_samples import NEW_TOOLS, SGD_SETS, TOOL_ROUND, Json, write_sgd, write_tools

RECIPE = Path(__file__).parents[1] / "recipes" / "gist-tools.yaml"
ARMS = {"hd": "Gists with names", "blind": "Names, descriptions deleted", "off": "The full text"}


@dataclass
class Arm:
    mode: str
    options: argparse.Namespace
    model: Path | None = None  # of the last round

    def words(self) -> list[Any]:
        words = [RECIPE, f"gist.mode={self.mode}", *self.options.overrides]
        words += [] if self.mode == "hd" else ["gist.reconstruct=0"]  # the controls have no description in a gist
        return words + ([f"model.name={self.model}"] if self.model else [])

    def train(self, name: str, *files: str) -> None:
        folder = self.options.out / f"{self.mode}-{name}"
        data = json.dumps([str(self.options.out / file) for file in files])
        run = [f"data.train={data}", f"training.output_dir={folder}", "training.resume_from_checkpoint=true"]
        harness.snugpack(folder.with_suffix(".json"), "train", *self.words(), *run)
        self.model = folder

    def score(self, title: str, file: Path | None = None) -> Json:
        """The scores, and under ``right`` whether each sample was."""
        out = self.options.out
        lines = out / f"{self.mode}, {title}.jsonl"
        chosen = [f"data.eval={file or out / f'{title}.json'}", f"gist.eval_samples={self.options.score}"]
        chosen += [f"gist.predictions={lines}"]
        found = harness.snugpack(lines.with_suffix(".json"), "gist", "eval", *self.words(), *chosen)
        return found | {"right": [json.loads(line)["correct"] for line in lines.read_bytes().splitlines()]}


def run_arm(options: argparse.Namespace, mode: str) -> dict[str, Json]:
    arm = Arm(mode, options)
    for number in range(1, options.rounds + 1):
        arm.train(str(number), f"train-{number}.json")
    scores = {title: arm.score(title) for title in SGD_SETS}
    arm.train("tools", *TOOL_ROUND)
    later = {NEW_TOOLS: None, "BFCL": harness.data_file("bfcl.jsonl"), "SGD dev again": options.out / "SGD dev.json"}
    return scores | {title: arm.score(title, file) for title, file in later.items()}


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
    parser.add_argument("--rounds", type=int, default=3, help="runs on SGD, each from the last one's weights")
    parser.add_argument("--others", type=int, default=4, help="the most other functions on offer in training")
    parser.add_argument("--per-draw", type=int, default=3, help="dialogues of a service that share documentation")
    parser.add_argument("--score", type=int, default=200, help="samples to score in each set")
    parser.add_argument("--jobs", type=int, default=1, help="arms that run at once, with up to 10 GB each")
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
        write_sgd(out, **{name: value for name, value in chosen.items() if name != "overrides"})
        write_tools(out)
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

"""Fine-tune SmolLM2-135M in each mode on the same samples, and score it on SGD's dev split and on SGD-X v5.

    python benchmarks/gist_accuracy.py --out runs/accuracy  # all samples: for a GPU
    python benchmarks/gist_accuracy.py --out runs/small --train 256 --score 200 training.per_device_train_batch_size=8

It runs the commands that a user would. Work that is already in --out is kept, so a run that was stopped goes on.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RECIPE = Path(__file__).parents[1] / "recipes" / "gist-smollm2.yaml"
COLUMNS = {
    "Answer loss": "answer_loss",
    "Joint goal": "joint_goal_accuracy",
    "Seen": "joint_goal_accuracy_seen",
    "Unseen": "joint_goal_accuracy_unseen",
    "Enumerated": "enumerated_slot_accuracy",
    "Parse failures": "parse_failures",
    "ROUGE-L": "rouge_l",
}


def snugpack(result, *words):
    if not result.exists():
        command = [sys.executable, "-m", "snugpack", *map(str, words), "--json"]
        result.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return json.loads(result.read_text())


def convert(out):
    if (out / "sgd_x.json").exists():
        return
    archive = Path(os.environ.get("SNUGPACK_DATA", ""), "sgd.tar.xz")
    if not archive.is_file():
        sys.exit("Skipped: set SNUGPACK_DATA to the folder that holds sgd.tar.xz.")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
        for name in "sgd", "sgd_x":
            flags = [f"--dataset_name={name}", "--use_index", "--json_instruction", "--add_prompt=v1"]
            snugpack(out / f"{name}.json", "gist", "convert", Path(folder, "sgd"), "--out", out / "data", *flags)


def training_file(out, count):
    """Whole dialogues, drawn at random."""
    whole, part = out / "data" / "train.json", out / "subset.json"
    if count is None:
        return whole
    records = json.loads(whole.read_text(encoding="utf-8"))
    records.sort(key=lambda record: random.Random(record["dialogue_id"]).random())
    part.write_text(json.dumps(records[:count]))
    return part


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train", type=int, help="samples to train on (default: all)")
    parser.add_argument("--score", type=int, help="samples to score (default: all)")
    parser.add_argument("--modes", default="hd,gist,off")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    settings, note = json.dumps([options.train, options.score, options.overrides]), out / "settings.json"
    if note.exists() and note.read_text() != settings:
        sys.exit(f"{out} holds a run with other settings. Choose another --out.")
    note.write_text(settings)
    convert(out)
    data = training_file(out, options.train)
    lines = [f"| Mode | Schemas | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 2) + "|"]
    for mode in options.modes.split(","):
        words = [RECIPE, f"gist.mode={mode}", f"training.output_dir={out / mode}", *options.overrides]
        snugpack(out / f"{mode}.json", "train", *words, f"data.train={data}", "training.resume_from_checkpoint=true")
        for name, config in ("SGD", "d3st"), ("SGD-X v5", "x5_d3st"):
            chosen = [f"data.train={out / 'data'}", f"data.config_name={config}"]
            chosen += [f"gist.eval_samples={options.score}"] if options.score else []
            scores = snugpack(out / f"{mode}-{config}.json", "gist", "eval", *words, *chosen)
            cells = [f"{v:.3f}" if isinstance(v := scores[key], float) else str(v) for key in COLUMNS.values()]
            lines.append(f"| `{mode}` | {name} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()

"""Derive the benchmarks' data files from the public originals. It needs only Python.

git clone https://github.com/google-research-datasets/dstc8-schema-guided-dialogue sgd
git clone https://github.com/openai/grade-school-math gsm8k
python benchmarks/derive_data.py --sgd sgd --gsm8k gsm8k --out data

Then set SNUGPACK_DATA to that folder. Each file is compared with the one behind docs/figures.md, by its SHA-256.
SGD (Rastogi et al.) is under CC BY-SA 4.0, and so is what is derived from it. GSM8K (Cobbe et al.) is under MIT.
"""

import argparse
import hashlib
import json
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

SGD_FILES = (1, 5, 9, 13, 17, 21, 25, 29, 33, 38, 42, 46, 50, 61, 65, 87, 91, 97, 101, 106, 110, 114, 120, 124)
FROM_EACH = 20
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
PUBLISHED = {
    "dialogue-state.jsonl": "9e585437d951186a904cb1cce9d991b171be227a03eaaf0cdba76641361857be",
    "replies.jsonl": "0ebe8db945d32a917cbd62dd61ec8c80f7183ef45ecd175aedb0134ff2a057c0",
    "math.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "math-preferences.jsonl": "1d23ef9d911d9bd9d2a9f6580520151230b9ae3bbd0fd9261df013c894e0dfdd",
}


def from_sgd(folder: Path) -> dict[str, bytes]:
    train = folder / "train"
    rng, files = random.Random(0), (_json(train / f"dialogues_{number:03}.json") for number in SGD_FILES)
    dialogues = [one for file in files for one in rng.sample(file, FROM_EACH)]
    rng.shuffle(dialogues)
    slots = {service["service_name"]: service["slots"] for service in _json(train / "schema.json")}
    return {
        "dialogue-state.jsonl": _lines(row for one in dialogues for row in _states(one, slots)),
        "replies.jsonl": _lines(row for one in dialogues for row in _replies(one)),
    }


def from_gsm8k(folder: Path) -> dict[str, bytes]:
    """math.jsonl is the test set as it is, but for the line ends that git gives it on Windows."""
    data = folder / "grade_school_math" / "data"
    problems = map(json.loads, (data / "example_model_solutions.jsonl").read_bytes().splitlines())
    return {
        "math.jsonl": (data / "test.jsonl").read_bytes().replace(b"\r\n", b"\n"),
        "math-preferences.jsonl": _lines(_preferences(problems)),
    }


def _states(dialogue: dict[str, Any], slots: dict[str, list[dict[str, Any]]]) -> Iterator[dict[str, str]]:
    """For each service that a user's turn is about: its numbered slots and the dialogue so far, then their values."""
    history = ""
    for turn in dialogue["turns"]:
        history += f"[{turn['speaker']}] {turn['utterance']}\n"
        for frame in turn["frames"] if turn["speaker"] == "USER" else ():
            own = slots[frame["service"]]
            numbers = {slot["name"]: number for number, slot in enumerate(own)}
            state = "".join(f" s{numbers[name]}={values[0]}" for name, values in frame["state"]["slot_values"].items())
            prompt = "".join(_described(number, slot) for number, slot in enumerate(own)) + history + "State:"
            yield {"prompt": prompt, "completion": state or " none", "dialogue": dialogue["dialogue_id"]}


def _described(number: int, slot: dict[str, Any]) -> str:
    choices = enumerate(slot["possible_values"] if slot["is_categorical"] else ())
    return f"s{number}: {slot['description']}{''.join(f' s{number}.{n} {value}' for n, value in choices)}\n"


def _replies(dialogue: dict[str, Any]) -> Iterator[dict[str, str]]:
    said = [turn["utterance"] for turn in dialogue["turns"]]
    for user, system in zip(said[0::2], said[1::2], strict=True):
        yield {"prompt": user + "\n", "completion": system}


def _preferences(problems: Iterable[dict[str, Any]]) -> Iterator[dict[str, str]]:
    """The human solution over the first wrong one. A problem that all four models solve gives no pair."""
    for problem in problems:
        if wrong := [problem[name]["solution"] for name in SOLVERS if not problem[name]["is_correct"]]:
            yield {"prompt": problem["question"] + "\n", "chosen": problem["ground_truth"], "rejected": wrong[0]}


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _lines(rows: Iterable[dict[str, str]]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sgd", type=Path, help="a copy of SGD's repository")
    parser.add_argument("--gsm8k", type=Path, help="a copy of GSM8K's repository")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not (options.sgd or options.gsm8k):
        parser.error("give --sgd, --gsm8k or both")
    try:
        files = (from_sgd(options.sgd) if options.sgd else {}) | (from_gsm8k(options.gsm8k) if options.gsm8k else {})
        options.out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if (path := options.out / name).exists() and path.read_bytes() != content:
                sys.exit(f"Error: {path} already exists, with other content. Remove it, or choose another --out.")
            path.write_bytes(content)
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}.")
    same = {name: hashlib.sha256(content).hexdigest() == PUBLISHED[name] for name, content in files.items()}
    for name, content in files.items():
        verdict = "the same as" if same[name] else "NOT the same as"
        print(f"{options.out / name}: {len(content.splitlines()):,} rows, {verdict} the file behind the figures")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()

"""What `gist_accuracy` trains on and scores: SGD's short turns, and requests to tools like those that users write.

A model wrote and labelled `tool_requests.jsonl`. Each line has a tool, and for each request the arguments of the calls
that it needs. No tool can serve another's requests. The line without a tool is talk that needs no call.
"""

import json
import math
import random
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks import harness

SGD_SETS = {  # what the converter is given, and which of its files is taken
    "SGD dev": ([], "dev.json"),
    "SGD-X v5": (["--dataset_name=sgd_x"], "v5/dev.json"),
    "Meaningless names": (["--meaningless_names=1"], "dev.json"),
    "Among other tools": (["--other_functions=12"], "dev.json"),
}
NEW_TOOLS = "New tools"
TOOL_ROUND = ("requests.json", "conversations.json", "rehearsed.json")
LONGEST = 260  # characters of dialogue
REHEARSED = 160  # SGD samples in the round on tools, against forgetting
OFFERS = (1, 1, 1, 1, 2, 2, 3, 4, 6, 12)  # how many tools are on offer in training
JOINTS = (" ", " Also: ", " And one more thing. ", " Then: ")

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    text: str
    calls: list[tuple[str, Json]]


def short_turns(sgd: Path, flags: list[str], file: str) -> list[Json]:
    with tempfile.TemporaryDirectory() as name:
        harness.snugpack(Path(name, "counts.json"), "gist", "convert", sgd, "--out", name, "--use_index", *flags)
        return [one for one in json.loads(Path(name, file).read_text("utf-8")) if len(one["input"]) <= LONGEST]


def write_sgd(out: Path, *, train: int, rounds: int, others: int, per_draw: int, score: int) -> None:
    """To train on, the first draws, which hold every service. To score, the same turns in each wording of dev."""
    drawn = ["--no_calls", "--meaningless_names=0.4", f"--other_functions={others}", f"--dialogues_per_draw={per_draw}"]
    with tempfile.TemporaryDirectory() as name, tarfile.open(harness.data_file("sgd.tar.xz")) as tar:
        tar.extractall(name, filter="data")
        sgd = Path(name, "sgd")
        records = sorted(short_turns(sgd, drawn, "train.json"), key=itemgetter("draw"))
        for number in range(rounds):
            (out / f"train-{number + 1}.json").write_text(json.dumps(records[number * train :][:train]))
        (out / "rehearsed.json").write_text(json.dumps(records[rounds * train :][:REHEARSED]))
        for file in (sgd / "train").glob("dialogues_*.json"):
            file.unlink()
        for title, (flags, file) in SGD_SETS.items():
            records = short_turns(sgd, [*flags, "--dialogues_per_draw=128"], file)  # few documentations to compress
            chosen = set(random.Random(0).sample([record["uid"] for record in records], score))
            (out / f"{title}.json").write_text(json.dumps([one for one in records if one["uid"] in chosen]))


def write_tools(out: Path) -> None:
    """Every fifth tool is held out, and these are all on offer at once. The others are trained on in two groupings."""
    *lines, last = map(json.loads, Path(__file__).with_name("tool_requests.jsonl").read_text("utf-8").splitlines())
    talk, rng = list(last["requests"]), random.Random(0)
    held, known = lines[::5], [line for number, line in enumerate(lines) if number % 5]
    rows = []
    for group in [*groups(known, rng), *groups(known, rng)]:
        strangers = [text for line in known if line not in group for text in line["requests"]]
        unfit = rng.sample(strangers, math.ceil(len(group) / 2)) + rng.sample(talk[6:], rng.random() < 0.4)
        rows += [conversation(request, group) for request in requests(group, unfit, rng)]
    (out / "requests.json").write_text(json.dumps(rows))
    (out / "conversations.json").write_text(json.dumps(list(openings())))
    unfit = rng.sample([text for line in known for text in line["requests"]], 24) + talk[:6]
    (out / f"{NEW_TOOLS}.json").write_text(json.dumps([question(one, held) for one in requests(held, unfit, rng)]))


def groups(lines: list[Json], rng: random.Random) -> Iterator[list[Json]]:
    left = rng.sample(lines, len(lines))
    while left:
        size = rng.choice(OFFERS)
        yield left[:size]
        left = left[size:]


def requests(group: list[Json], unfit: list[str], rng: random.Random) -> list[Request]:
    """Each tool's own, some that join those of two tools, and the ``unfit``, which need no call."""
    own = [
        [Request(text, [(line["tool"]["name"], call) for call in calls]) for text, calls in line["requests"].items()]
        for line in group
    ]
    pairs = [[rng.choice(some[:2]) for some in rng.sample(own, 2)] for _ in range((len(group) + 1) // 3)]
    joined = [Request(one.text + rng.choice(JOINTS) + other.text, one.calls + other.calls) for one, other in pairs]
    return [one for some in own for one in some] + joined + [Request(text, []) for text in unfit]


def conversation(request: Request, group: list[Json]) -> Json:
    calls = [{"function": {"name": name, "arguments": json.dumps(given)}} for name, given in request.calls]
    answer = {"content": "", "tool_calls": calls} if calls else {"content": "No tool does that."}
    return {
        "messages": [{"role": "user", "content": request.text}, {"role": "assistant", **answer}],
        "tools": [line["tool"] for line in group],
    }


def question(request: Request, group: list[Json]) -> Json:
    return {
        "category": ("no call", "one call", "several calls")[min(len(request.calls), 2)],
        "messages": [{"role": "user", "content": request.text}],
        "tools": [line["tool"] for line in group],
        "accepted": [{name: {key: [value] for key, value in given.items()}} for name, given in request.calls],
    }


def openings() -> Iterator[Json]:
    """The short turns of Glaive's conversations with tools. Many begin alike, and the first of those is taken."""
    seen = set()
    for row in json.loads(harness.data_file("tool-calls-sharegpt.json").read_text("utf-8")):
        messages = row["conversations"]
        said = list(accumulate(len(message["value"]) for message in messages))
        turns = sum(length <= LONGEST for length in said[::2])  # the assistant's is every second message
        if turns and json.loads(row["tools"]) and messages[0]["value"] not in seen:
            seen.add(messages[0]["value"])
            yield {"conversations": messages[: 2 * turns], "tools": row["tools"]}

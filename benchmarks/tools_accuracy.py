"""How often granite-4.0-350m calls rightly, with its tools as JSON, as signatures, retrieved, and as learnt tokens.

dev   every fifth tool of tool_requests.jsonl, with its requests and 20 that need no tool. The method was chosen on it
bfcl  40 tools of BFCL with their questions, and 40 of its questions that need none. Nothing is learnt from those

python -m benchmarks.tools_accuracy dev|bfcl --out FOLDER [--shares 0.2 0.1] [--arms ARM ...]
"""

import argparse
import json
import math
import random
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.stats import binomtest, bootstrap

from benchmarks import harness
from snugpack.data.chat.template import Template
from snugpack.gist.inference.scores import has_accepted_values
from snugpack.gist.learnt.calls import ToolCall
from snugpack.gist.learnt.definitions import signature_text
from snugpack.gist.learnt.prompts import Prompts
from snugpack.gist.learnt.template import Shortening
from snugpack.models import compute_dtype
from snugpack.models.writing import Limits, write_answers
from snugpack.recipe import read_recipe
from snugpack.tasks.tools import ToolsTask

MODEL, TOOLS, RETRIEVED, BEHIND = "ibm-granite/granite-4.0-350m", 40, 5, 0.03
ARMS = ("json", "signatures", "retrieved", "tokens")


@dataclass(frozen=True)
class Question:
    text: str
    tool: int | None
    accepted: list[dict[str, list[Any]]]  # for each call, the values that are right for each argument


def dev() -> tuple[list[Any], list[Question]]:
    lines = list(map(json.loads, Path(__file__).with_name("tool_requests.jsonl").read_text("utf-8").splitlines()))
    chosen = [line for line in lines if line["tool"]][::5]
    questions = [
        Question(text, number, [{name: [value] for name, value in call.items()} for call in calls])
        for number, line in enumerate(chosen)
        for text, calls in line["requests"].items()
        if calls
    ]
    idle = next(line["requests"] for line in lines if not line["tool"])
    tools = [{"type": "function", "function": line["tool"]} for line in chosen]
    return tools, questions + [Question(text, None, []) for text in list(idle)[:20]]


def bfcl() -> tuple[list[Any], list[Question]]:
    rows = list(map(json.loads, harness.data_file("bfcl.jsonl").read_text("utf-8").splitlines()))
    rows = [row for row in rows if len(row["messages"]) == 1]
    random.Random(0).shuffle(rows)
    named = {row["tools"][0]["function"]["name"]: row for row in rows if row["accepted"] and len(row["tools"]) == 1}
    chosen, idle = list(named.values())[:TOOLS], [row for row in rows if not row["accepted"]][:TOOLS]
    questions = [
        Question(row["messages"][0]["content"], number, [forms for call in row["accepted"] for forms in call.values()])
        for number, row in enumerate(chosen)
    ]
    return [row["tools"][0] for row in chosen], questions + [
        Question(row["messages"][0]["content"], None, []) for row in idle
    ]


def retriever(texts: list[str]) -> Callable[[Question], list[int]]:
    """BM25, with its usual constants, over the words of each tool's JSON."""

    def words(text: str) -> list[str]:
        return re.findall(r"[a-z]+", text.lower())

    counts = [Counter(words(text)) for text in texts]
    mean, holders = np.mean([one.total() for one in counts]), Counter(word for one in counts for word in one)
    rarity = {word: math.log(1 + (len(texts) - count + 0.5) / (count + 0.5)) for word, count in holders.items()}

    def score(asked: set[str], own: Counter[str]) -> float:
        damping = 1.2 * (0.25 + 0.75 * own.total() / mean)
        return sum(rarity[word] * own[word] / (own[word] + damping) for word in asked & own.keys())

    return lambda question: sorted(np.argsort([-score(set(words(question.text)), own) for own in counts])[:RETRIEVED])


def is_right(calls: list[ToolCall] | None, question: Question, prompts: Prompts) -> bool:
    if calls is None or len(calls) != len(question.accepted):
        return False
    name = None if question.tool is None else prompts.definitions[question.tool].name
    return all(call.name == name for call in calls) and any(
        all(has_accepted_values(call.arguments, forms) for call, forms in zip(order, question.accepted, strict=True))
        for order in permutations(calls)
    )


class Exam:
    def __init__(self, prompts: Prompts, questions: list[Question], dtype: torch.dtype) -> None:
        self.prompts, self.questions, self.dtype = prompts, questions, dtype
        self.all = list(range(len(prompts.definitions)))
        order = random.Random(0).sample(self.all, len(self.all))
        self.quarters = [order[start::4] for start in range(4)]

    def quarter(self, question: Question) -> list[int]:
        """Return the random quarter that has the question's tool, or any."""
        own = (quarter for quarter in self.quarters if question.tool in quarter)
        return next(own, self.quarters[len(question.text) % 4])

    def scores(
        self, folder: str, offers: dict[str, Callable[[Question], list[int]]], template: str | None = None
    ) -> Any:
        """Yield each offer's name, its mean prompt, and which answers are right. The stock library loads the folder."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype).eval()
        limits = Limits(ends=self.prompts.ends, most=256, is_enough=self.prompts.is_enough)
        for name, offer in offers.items():
            asked = [
                tokenizer.apply_chat_template(
                    [{"role": "user", "content": one.text}],
                    tools=[self.prompts.definitions[tool].offered for tool in offer(one)],
                    chat_template=template,
                    add_generation_prompt=True,
                ).input_ids
                for one in self.questions
            ]
            pairs = zip(write_answers(model, asked, limits), self.questions, strict=True)
            right = [is_right(self.prompts.calls(answer, offer(one)), one, self.prompts) for answer, one in pairs]
            yield name, np.mean(list(map(len, asked))), np.array(right)


def learnt(options: argparse.Namespace, words: list[str], share: float) -> Path:
    folder, started = options.out / f"share-{share}", time.monotonic()
    words = [*words, f"gist.share={share}", f"training.output_dir={folder}", "training.resume_from_checkpoint=true"]
    summary = harness.snugpack(folder.with_name(f"{folder.name}.json"), "gist", "learn", *words)
    print(f"At {share}, after {time.monotonic() - started:,.0f} s: {summary['tools']}")
    print(f"The peak so far is {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f} GB.", flush=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", choices=("dev", "bfcl"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.2, 0.1])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tools, questions = dev() if options.questions == "dev" else bfcl()
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "tools.json").write_text(json.dumps(tools))
    words = [f"model.name={MODEL}", f"tools={options.out / 'tools.json'}"]
    task = ToolsTask(read_recipe([*words, "task=tools"]))
    prompts, exam = task.prompts, Exam(task.prompts, questions, compute_dtype(task.args))
    both = {"all": lambda _: exam.all, "a quarter": exam.quarter}
    arms = {}
    if "json" in options.arms:
        arms["JSON"] = exam.scores(MODEL, both)
    if "signatures" in options.arms:
        render = Template(prompts.tokenizer).calling
        sources = Shortening(render).sources([(one, signature_text(one)) for one in prompts.definitions])
        arms["signatures"] = exam.scores(MODEL, {"all": both["all"]}, sources["default"])
    if "retrieved" in options.arms:
        arms["JSON, retrieved"] = exam.scores(MODEL, {"five": retriever([one.text for one in prompts.definitions])})
    for share in options.shares if "tokens" in options.arms else ():
        arms[f"tokens at {share}"] = exam.scores(str(learnt(options, words, share)), both)
    calling, results = np.array([one.tool is not None for one in questions]), {}
    print("| Tools as | On offer | Prompt | Right | Of those with a call | Of those without |")
    for arm, scores in arms.items():
        for offer, tokens, right in scores:
            results[arm, offer] = right
            low, high = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
            parts = " | ".join(f"{right[some].sum()} of {some.sum()}" for some in (calling, ~calling))
            print(
                f"| {arm} | {offer} | {tokens:,.0f} | {right.mean():.3f} ({low:.2f} to {high:.2f}) | {parts} |",
                flush=True,
            )
    outcomes = []
    for offer in (offer for offer in both if {("JSON", offer), ("tokens at 0.2", offer)} <= results.keys()):
        lead = results["JSON", offer].astype(int) - results["tokens at 0.2", offer]
        low, high = bootstrap([lead], np.mean, method="percentile", rng=0).confidence_interval
        outcomes.append(
            harness.judge(f"behind the JSON, {offer} ({low:.2f} to {high:.2f})", lead.mean(), BEHIND, at_most=True)
        )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

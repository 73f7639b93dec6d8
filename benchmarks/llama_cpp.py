"""The manual's way to llama.cpp: train a LoRA, merge it, convert it, and compare greedy answers with transformers'.

docs/adapters.md says where the converter and the programs come from.

python -m benchmarks.llama_cpp --converter convert_hf_to_gguf.py --programs llama/bin [MODEL ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks import harness

CHATS = Path(__file__).parents[1] / "examples" / "chats.jsonl"
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": ["data.chat_template=HuggingFaceTB/SmolLM2-135M-Instruct"],
    "ibm-granite/granite-4.0-350m": [],
}
QUESTIONS = [
    "How many hours are 3 days?",
    "How many minutes are 12 hours?",
    "How many metres are 7 kilometres?",
    "How many days are 11 weeks?",
    "Name a colour.",
]
MOST_TOKENS = 24


def merged(name: str, folder: Path) -> Path:
    words = [f"model.name={name}", *MODELS.get(name, []), f"data.train={CHATS}", "model.lora.rank=16"]
    words += ["training.max_steps=24", "training.learning_rate=1e-3", "training.per_device_train_batch_size=4"]
    harness.snugpack(folder / "train.json", "train", *words, f"training.output_dir={folder / 'run'}")
    summary = harness.snugpack(folder / "merge.json", "merge", f"model.name={folder / 'run'}")
    print(f"{name}: merged in {summary['dtype']}, which keeps {summary['update_kept']:.1%} of the update")
    return Path(summary["merged"])


def llama_answer(programs: Path, file: Path, question: str) -> str:
    """llama.cpp applies the chat template and finds the end of the turn by itself."""
    words = [
        "-m",
        file,
        "--jinja",
        "--single-turn",
        "--temp",
        0,
        "-n",
        MOST_TOKENS,
        "--no-display-prompt",
        "-p",
        question,
    ]
    return _run(programs / "llama-completion", *words).partition("[end of text]")[0].strip()


def agreements(name: str, converter: Path, programs: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model, file = merged(name, Path(folder)), Path(folder, "model.gguf")
        _run(sys.executable, converter, model, "--outfile", file, "--outtype", "f32")
        stock, count = transformers.pipeline("text-generation", str(model), dtype="float32"), 0
        for question in QUESTIONS:
            (reply,) = stock([{"role": "user", "content": question}], do_sample=False, max_new_tokens=MOST_TOKENS)
            expected, given = reply["generated_text"][-1]["content"].strip(), llama_answer(programs, file, question)
            print(f"  {given!r}" + ("" if given == expected else f", but transformers says {expected!r}"))
            count += given == expected
    return count


def _run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--converter", type=Path, required=True)
    parser.add_argument("--programs", type=Path, required=True)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    outcomes = [
        harness.judge("equal answers", agreements(name, options.converter, options.programs), len(QUESTIONS))
        for name in options.models
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

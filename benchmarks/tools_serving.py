"""A folder of ``gist learn`` and its base in llama.cpp's server, asked through the ``openai`` client with all tools.

docs/adapters.md says where the converter and the programs come from. FOLDER is the --out of tools_accuracy.

python -m benchmarks.tools_serving dev|bfcl FOLDER --converter convert_hf_to_gguf.py --programs llama/bin
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import openai
from huggingface_hub import snapshot_download

from benchmarks import harness, tools_accuracy
from benchmarks.processes import free_port

REQUESTS = 5


@contextmanager
def serving(model: Path, options: argparse.Namespace) -> Iterator[openai.OpenAI]:
    with tempfile.TemporaryDirectory() as folder:
        file, port = Path(folder, "model.gguf"), free_port()
        convert = [sys.executable, options.converter, model, "--outfile", file, "--outtype", "q8_0"]
        subprocess.run(convert, check=True, capture_output=True)
        words = "-m", file, "--jinja", "--host", "127.0.0.1", "--port", str(port), "-c", "8192", "--parallel", "1"
        command = [options.programs / "llama-server", *words, "--slot-save-path", folder]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=1800, max_retries=0)
            try:
                while server.poll() is None:
                    with suppress(openai.APIError):
                        client.models.list()
                        break
                    time.sleep(0.5)
                yield client
            finally:
                server.kill()


def measure(name: str, client: openai.OpenAI, tools: list[Any], texts: list[str]) -> bool:
    """Return whether a call came, and then words for its result. The server keeps the first request's prefix."""

    def ask(messages: list[Any]) -> Any:
        return client.chat.completions.create(model=name, messages=messages, tools=tools, temperature=0, max_tokens=80)

    chats = [[{"role": "user", "content": text}] for text in texts]
    started, first = time.perf_counter(), ask(chats[0])
    seconds = time.perf_counter() - started
    slot = str(client.base_url.join("/slots/0?action=save"))
    cache = client.post(slot, body={"filename": "slot"}, cast_to=dict[str, Any])["n_written"]
    replies = [first, *map(ask, chats[1:])]
    waited = median(reply.timings["prompt_ms"] for reply in replies[1:]) / 1000
    rate = median(reply.timings["predicted_per_second"] for reply in replies[1:])
    figures = f"{first.usage.prompt_tokens:,} | {cache / 1e6:.0f} MB | {seconds:.1f} s | {waited:.2f} s | {rate:.1f}"
    print(f"| {name} | {figures} |", flush=True)
    turns = [(chat, reply.choices[0].message) for chat, reply in zip(chats, replies, strict=True)]
    for chat, turn in (pair for pair in turns if pair[1].tool_calls):
        results = [
            {"role": "tool", "tool_call_id": one.id, "content": json.dumps({"result": 42})} for one in turn.tool_calls
        ]
        words = ask([*chat, turn.model_dump(exclude_none=True), *results]).choices[0].message.content
        print(f"  {chat[0]['content']!r}: {turn.tool_calls[0].function}, and then {words!r}")
        return bool(words)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", choices=("dev", "bfcl"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--converter", type=Path, required=True)
    parser.add_argument("--programs", type=Path, required=True)
    options = parser.parse_args()
    tools, questions = getattr(tools_accuracy, options.questions)()
    base = Path(snapshot_download(tools_accuracy.MODEL, allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt"]))
    print("| Tools as | Prompt | Its cache | First request | Reading a later one | Tokens written a second |")
    outcomes = []
    for name, model in ("tokens", options.folder / "share-0.2"), ("JSON", base):
        with serving(model, options) as client:
            is_whole = measure(name, client, tools, [one.text for one in questions[:REQUESTS]])
        outcomes.append(harness.judge("a call, and then words", is_whole, 1))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

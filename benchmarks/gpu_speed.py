"""Fine-tuning on a GPU: the padded Trainer, flattened batches, and snugpack, on the same steps.

The model has Llama 3.2 1B's shape and random weights, at 128 samples a step, or 32 episodes; under 20 GB it is half as
wide. It is held in bfloat16, or on older cards trained in mixed float16. Flattening uses the fastest attention kernel
that snugpack finds, and scores only labelled cells. Where Liger is installed, the flattening arm gets all its kernels
and snugpack its layer kernels. Nothing is downloaded: the tokenizer is trained on the data. Without a GPU, or with
--toy, a toy model runs instead, which checks the script and measures nothing.

python -m benchmarks.gpu_speed [--toy]
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import snugpack
from benchmarks import harness
from benchmarks.agent_data import Corpus
from benchmarks.harness import Result, Row
from snugpack.attention.kernels import Kernel, Sizes
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.varlen import InPlace, VarlenBatch
from snugpack.commands.bench.stock import flattened
from snugpack.data.files.find import read_rows
from snugpack.data.padding import pad_rows
from snugpack.models.liger import LIGER_LAYERS, has_liger
from snugpack.probe import probe

GPU = torch.cuda.is_available()
REAL = GPU and "--toy" not in sys.argv
LIGER = GPU and has_liger()
BF16 = GPU and torch.cuda.is_bf16_supported(including_emulation=False)
STEP, STEPS = (128, 4) if REAL else (8, 1)
VOCABULARY = 4096  # of the tokenizer
# The loss scale can skip other steps in each arm, so under float16 the losses are compared on unchanged weights.
ON_THE_CARD: dict[str, Any] = {"use_cpu": not GPU} | ({"fp16": True, "learning_rate": 0.0} if GPU and not BF16 else {})


@dataclass(frozen=True)
class Case:
    file: str | None  # None for agent episodes
    padded: int  # the micro-batch
    flattened: tuple[int, ...]  # those that are tried
    grouped: bool = False
    shares: bool = True  # whether the target follows the token ratio


CASES = {
    "dialogue-state": Case("dialogue-state.jsonl", 8, (16, 32)),
    "dialogue-state, grouped": Case("dialogue-state.jsonl", 8, (32,), grouped=True),
    "agent episodes": Case(None, 2, (4,)),
    "replies": Case("replies.jsonl", 32, (128,), shares=False),
    "math": Case("math.jsonl", 8, (32, 64), shares=False),
}


@cache
def best_kernel() -> Kernel:
    """Return the first that passes the start-up check."""
    shape = config()
    shape.update({"num_hidden_layers": 1, "vocab_size": VOCABULARY})
    with torch.device("cuda"), torch.random.fork_rng():
        small = transformers.LlamaForCausalLM(shape)
    with torch.autocast("cuda", torch.bfloat16 if BF16 else torch.float16):
        return probe(small).layout.varlen[0]


def varlen(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **given: Any) -> tuple[Any, None]:
    """What transformers' flash attention does with a flattened batch: one call of the kernel, forward and backward."""
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    sizes = Sizes(*(given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")))
    batch = VarlenBatch(best_kernel(), queries=torch.empty(0), keys=torch.empty(0), sizes=sizes)
    with torch.autocast("cuda", enabled=False):
        return InPlace.apply(q, k, v, batch, Scoring(Rule(), scaling))[None], None


def config() -> Any:
    width, layers, vocabulary = (2048, 16, 128_256) if REAL else (64, 1, VOCABULARY)
    if REAL and torch.cuda.get_device_properties(0).total_memory < 20e9:
        width //= 2
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 64),
        num_key_value_heads=max(1, width // 256),
        tie_word_embeddings=True,
        max_position_embeddings=8192,
    )


def model(attention: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        dtype = torch.bfloat16 if BF16 else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config(), attn_implementation=attention, dtype=dtype)


def trainer(arm: str, steps: list[list[Row]], micro_batch: int) -> Any:
    rows, size = [row for step in steps for row in step], len(steps[0])
    arguments = partial(harness.arguments, size, min(micro_batch, size), **ON_THE_CARD)
    if arm == "padded":
        return transformers.Trainer(model("sdpa"), arguments(), pad_rows, rows)
    if arm == "flattened":
        collator = partial(flattened, return_flash_attn_kwargs=True)
        args = arguments(use_liger_kernel=LIGER)
        return transformers.Trainer(model("builtin_varlen" if GPU else "sdpa"), args, collator, rows)
    args = arguments(use_liger_kernel=LIGER, liger_kernel_config=LIGER_LAYERS)
    return snugpack.Trainer(
        model("sdpa"), args, train_dataset=rows, packing=snugpack.Packing(budget=None if REAL else 2048)
    )


def fastest(name: str, measure: Callable[[int], Result], micro_batches: tuple[int, ...]) -> Result:
    results = []
    for micro_batch in micro_batches:
        gc.collect()
        try:
            results.append(measure(micro_batch))
        except torch.OutOfMemoryError:
            print(f"{name} does not fit at {micro_batch} a micro-batch.")
    if results:
        return min(results, key=lambda result: result.seconds)
    if min(micro_batches) == 1:
        raise SystemExit("This card is too small for the benchmark.")
    return fastest(name, measure, (min(micro_batches) // 2,))


def best_of(arm: str, steps: list[list[Row]], micro_batches: tuple[int, ...]) -> Result:
    return fastest(arm, lambda micro_batch: harness.timed(partial(trainer, arm, steps, micro_batch)), micro_batches)


def tokenizer() -> Any:
    files = {str(harness.data_file(case.file)) for case in CASES.values() if case.file}
    texts = (str(value) for file in sorted(files) for row in read_rows(file) for value in row.fields.values())
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=["<|end|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>")


def steps_of(case: Case, words: Any) -> list[list[Row]]:
    """The first step warms up."""
    if case.file is None:
        size = STEP // 4
        rows = Corpus(harness.LAYERS, 1.0 if REAL else 0.05, words).rows(size * (STEPS + 1), by_turn=False)
        return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]
    store = harness.tokenised(case.file, words)
    drawn = harness.draw_steps(store, STEP, STEPS + 1, grouped=case.grouped)
    return [[harness.folded(store.paths(index)[0], VOCABULARY) for index in step] for step in drawn]


def describe_machine() -> None:
    print(f"{torch.cuda.get_device_name()}; {best_kernel().name} attention; Liger: {LIGER}" if GPU else "No GPU.")
    if not REAL:
        print("A toy model: this checks the script only.")


def race(name: str, case: Case, steps: list[list[Row]], padded: Result) -> bool:
    results = {"padded": padded, "flattened": best_of("flattened", steps, case.flattened)}
    results["snugpack"] = best_of("snugpack", steps, (case.padded,))
    harness.check_same_losses(results, 2e-2 if GPU else 1e-4)
    tokens, ratio = sum(len(row["input_ids"]) for step in steps[1:] for row in step), harness.token_ratio(steps[1:])
    print(f"{name}: token ratio {ratio:.2f}")
    for arm, result in results.items():
        memory = f"{result.peak / 1e9:7.1f} GB" if REAL else ""
        print(f"  {arm:12}{tokens / result.seconds:10,.0f} real tokens/s{memory}", flush=True)
    if not REAL:
        return True
    gain, samples = (
        results["flattened"].seconds / results["snugpack"].seconds,
        [[[row] for row in step] for step in steps[1:]],
    )
    is_fast = harness.judge("against flattening", gain, 0.9 * ratio if case.shares else 1.0)
    return harness.check_prediction(lambda: transformers.LlamaForCausalLM(config()), samples, gain) and is_fast


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.AttentionInterface.register("builtin_varlen", varlen)
    words = tokenizer()
    steps = {name: steps_of(case, words) for name, case in CASES.items()}
    describe_machine()
    # Liger patches transformers for the rest of the process, so every padded arm comes first.
    padded = {name: best_of("padded", steps[name], (case.padded,)) for name, case in CASES.items()}
    outcomes = [race(name, case, steps[name], padded[name]) for name, case in CASES.items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

"""On a GPU: the padded Trainer, flattening with a variable-length kernel, and snugpack, on the same steps.

The model has Llama 3.2 1B's shape and random weights, at 128 samples a step; under 20 GB it is half as wide. It is held
in bfloat16, or on older cards trained in mixed float16. Flattening uses flash attention where PyTorch has it, and else
the memory-efficient kernel. Where Liger is installed, the flattening arm gets all its kernels and snugpack its layer
kernels. Nothing is downloaded: the tokenizer is trained on the data. Without a GPU, or with --toy, a toy model runs
instead, which checks the script and measures nothing.

python -m benchmarks.gpu_speed [--toy]
"""

import gc
import sys
from functools import partial
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import snugpack
from benchmarks import harness
from benchmarks.harness import Result, Row
from snugpack.attention.kernels import card_kernels
from snugpack.data.files.find import read_rows
from snugpack.data.padding import pad_rows
from snugpack.models.liger import LIGER_LAYERS, has_liger

GPU = torch.cuda.is_available()
REAL = GPU and "--toy" not in sys.argv
LIGER = GPU and has_liger()
BF16 = GPU and torch.cuda.is_bf16_supported(including_emulation=False)
STEP, STEPS = (128, 4) if REAL else (8, 1)
# The file, whether steps are grouped, micro-batches for padding and for flattening, and the target against flattening.
CASES = {
    "dialogue-state": ("dialogue-state.jsonl", False, 8, (16, 32), 1.5),
    "dialogue-state, grouped": ("dialogue-state.jsonl", True, 8, (32,), 3.7),
    "replies": ("replies.jsonl", False, 32, (128,), 1.0),
    "math": ("math.jsonl", False, 8, (32, 64), 1.0),
}


def best_kernel() -> str:
    return card_kernels(torch.device("cuda", 0))[0].name


def varlen(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **given: Any) -> tuple[Any, None]:
    """What flash_attention_2 or xFormers does with a flattened batch, through PyTorch's copy of its kernel."""
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    sizes = [given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    if best_kernel() == "flash":
        out = torch.ops.aten._flash_attention_forward(q[0], k[0], v[0], *sizes, 0.0, True, False, scale=scaling)[0]
        return out[None], None
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    return torch.ops.aten._efficient_attention_forward(q, k, v, None, *sizes, 0.0, 2, True, scale=scaling)[0], None


def model(attention: str) -> Any:
    width, layers, vocabulary = (2048, 16, 128_256) if REAL else (64, 1, 4096)
    if REAL and torch.cuda.get_device_properties(0).total_memory < 20e9:
        width //= 2
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 64),
        num_key_value_heads=max(1, width // 256),
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        dtype = torch.bfloat16 if BF16 else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)


def trainer(arm: str, rows: list[Row], micro_batch: int) -> Any:
    # The loss scale can skip other steps in each arm, so under float16 the losses are compared on unchanged weights.
    precision = {"fp16": True, "learning_rate": 0.0} if GPU and not BF16 else {}
    arguments = partial(harness.arguments, STEP, min(micro_batch, STEP), use_cpu=not GPU, **precision)
    if arm == "padded":
        return transformers.Trainer(model("sdpa"), arguments(), pad_rows, rows)
    if arm == "flattened":
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        args = arguments(use_liger_kernel=LIGER)
        return transformers.Trainer(model("builtin_varlen" if GPU else "sdpa"), args, collator, rows)
    args = arguments(use_liger_kernel=LIGER, liger_kernel_config=LIGER_LAYERS)
    return snugpack.Trainer(
        model("sdpa"), args, train_dataset=rows, packing=snugpack.Packing(budget=None if REAL else 2048)
    )


def fastest(arm: str, rows: list[Row], micro_batches: tuple[int, ...]) -> Result:
    results = []
    for micro_batch in micro_batches:
        gc.collect()
        try:
            results.append(harness.timed(partial(trainer, arm, rows, micro_batch)))
        except torch.OutOfMemoryError:
            print(f"{arm} does not fit at {micro_batch} a micro-batch.")
    if not results and min(micro_batches) == 1:
        raise SystemExit("This card is too small for the benchmark.")
    return (
        min(results, key=lambda result: result.seconds) if results else fastest(arm, rows, (min(micro_batches) // 2,))
    )


def tokenizer() -> Any:
    files = {str(harness.data_file(case[0])) for case in CASES.values()}
    texts = (str(value) for file in sorted(files) for row in read_rows(file) for value in row.fields.values())
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, vocab_size=4096, special_tokens=["<|end|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.AttentionInterface.register("builtin_varlen", varlen)
    words, steps = tokenizer(), {}
    for name, (file, grouped, *_) in CASES.items():
        store = harness.tokenised(file, words)
        drawn = harness.draw_steps(store, STEP, STEPS + 1, grouped=grouped)
        steps[name] = [[harness.folded(store.paths(index)[0], 4096) for index in step] for step in drawn]
    rows = {name: [row for step in own for row in step] for name, own in steps.items()}
    # Liger patches transformers for the rest of the process, so every padded arm comes first.
    results = {name: {"padded": fastest("padded", rows[name], (case[2],))} for name, case in CASES.items()}
    print(f"{torch.cuda.get_device_name()}; {best_kernel()} attention; Liger: {LIGER}" if GPU else "No GPU.")
    if not REAL:
        print("A toy model: this checks the script only.")
    outcomes = []
    for name, (_, _, usual, flattened, target) in CASES.items():
        own = results[name]
        own |= {
            "flattened": fastest("flattened", rows[name], flattened),
            "snugpack": fastest("snugpack", rows[name], (usual,)),
        }
        harness.check_same_losses(own, 2e-2 if GPU else 1e-4)
        tokens = sum(len(row["input_ids"]) for row in rows[name][STEP:])
        print(f"{name}: token ratio {harness.token_ratio(steps[name][1:]):.2f}")
        for arm, result in own.items():
            memory = f"{result.peak / 1e9:7.1f} GB" if REAL else ""
            print(f"  {arm:12}{tokens / result.seconds:10,.0f} real tokens/s{memory}", flush=True)
        if REAL:
            outcomes.append(
                harness.judge("against flattening", own["flattened"].seconds / own["snugpack"].seconds, target)
            )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

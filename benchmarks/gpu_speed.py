"""On a GPU: the padded Trainer, flattening with variable-length flash attention, and snugpack, on the same steps.

The model has Llama 3.2 1B's shape and random weights, in bfloat16, at 128 samples a step. Where Liger is installed,
the flattening arm gets all its kernels and snugpack its layer kernels. Nothing is downloaded: the tokenizer is
trained on the data. Without a GPU a toy model runs instead, which checks the script and measures nothing.

python -m benchmarks.gpu_speed
"""

import gc
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import snugpack
from benchmarks import harness
from benchmarks.harness import Result, Row
from snugpack.data.files.find import read_rows
from snugpack.data.padding import pad_rows
from snugpack.tasks.arguments import LIGER_LAYERS

GPU = torch.cuda.is_available()
LIGER = GPU and find_spec("liger_kernel") is not None
STEP, STEPS = (128, 4) if GPU else (8, 1)
# The file, whether steps are grouped, micro-batches for padding and for flattening, and the target against flattening.
CASES = {
    "dialogue-state": ("dialogue-state.jsonl", False, 8, (16, 32), 1.5),
    "dialogue-state, grouped": ("dialogue-state.jsonl", True, 8, (32,), 3.7),
    "replies": ("replies.jsonl", False, 32, (128,), 1.0),
    "math": ("math.jsonl", False, 8, (32, 64), 1.0),
}


def flash(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **given: Any) -> tuple[Any, None]:
    """What flash_attention_2 does with a flattened batch, through the copy of that kernel inside PyTorch."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    sizes = [given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False, scale=scaling)[0][None], None


def model(attention: str) -> Any:
    width, layers, vocabulary = (2048, 16, 128_256) if GPU else (64, 1, 4096)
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
        dtype = torch.bfloat16 if GPU else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)


def trainer(arm: str, rows: list[Row], micro_batch: int) -> Any:
    arguments = partial(harness.arguments, STEP, min(micro_batch, STEP), use_cpu=not GPU)
    if arm == "padded":
        return transformers.Trainer(model("sdpa"), arguments(), pad_rows, rows)
    if arm == "flattened":
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        args = arguments(use_liger_kernel=LIGER)
        return transformers.Trainer(model("builtin_varlen" if GPU else "sdpa"), args, collator, rows)
    args = arguments(use_liger_kernel=LIGER, liger_kernel_config=LIGER_LAYERS)
    return snugpack.Trainer(model("sdpa"), args, train_dataset=rows)


def fastest(arm: str, rows: list[Row], micro_batches: tuple[int, ...]) -> Result:
    results = []
    for micro_batch in micro_batches:
        gc.collect()
        try:
            results.append(harness.timed(partial(trainer, arm, rows, micro_batch)))
        except torch.OutOfMemoryError:
            print(f"{arm} does not fit at {micro_batch} a micro-batch.")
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
    transformers.AttentionInterface.register("builtin_varlen", flash)
    words, steps = tokenizer(), {}
    for name, (file, grouped, *_) in CASES.items():
        store = harness.tokenised(file, words)
        drawn = harness.draw_steps(store, STEP, STEPS + 1, grouped=grouped)
        steps[name] = [[harness.folded(store.paths(index)[0], 4096) for index in step] for step in drawn]
    rows = {name: [row for step in own for row in step] for name, own in steps.items()}
    # Liger patches transformers for the rest of the process, so every padded arm comes first.
    results = {name: {"padded": fastest("padded", rows[name], (case[2],))} for name, case in CASES.items()}
    print(f"{torch.cuda.get_device_name() if GPU else 'No GPU: a check of the script only'}; Liger: {LIGER}")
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
            memory = f"{result.peak / 1e9:7.1f} GB" if GPU else ""
            print(f"  {arm:12}{tokens / result.seconds:10,.0f} real tokens/s{memory}", flush=True)
        if GPU:
            outcomes.append(
                harness.judge("against flattening", own["flattened"].seconds / own["snugpack"].seconds, target)
            )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

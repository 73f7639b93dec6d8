"""``snugpack plan``'s estimate of memory against the measured peak of ``snugpack train``'s model and trainer.

python -m benchmarks.memory_estimate
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import harness
from snugpack.recipe import read_recipe
from snugpack.report import memory
from snugpack.tasks.base import find_task

TOKENS = 512
LORA, HALF, CHECKPOINTING = "model.lora.rank=16", "training.bf16=true", "training.gradient_checkpointing=true"
METHODS = {
    "all weights, float32": [],
    "LoRA, float32": [LORA],
    "all weights": [HALF],
    "all weights, checkpointing": [HALF, CHECKPOINTING],
    "LoRA": [HALF, LORA],
    "LoRA, checkpointing": [HALF, LORA, CHECKPOINTING],
    "4-bit LoRA": [HALF, LORA, "model.quantize=4bit"],
}
SHAPES = {
    "SmolLM2's, 10 layers": partial(harness.smol_shape, 10),
    "Qwen2.5-1.5B's, 2 layers": lambda: transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config(
            vocab_size=10_850,
            hidden_size=1536,
            intermediate_size=8960,
            num_hidden_layers=2,
            num_attention_heads=12,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
    ),
}


def peak(words: list[str]) -> tuple[float, float]:
    """The estimate and the measurement, in bytes. The libraries are loaded first, and count in neither."""
    recipe = read_recipe(words)
    task, size = find_task(recipe), memory.measure(recipe)
    return memory.tensor_bytes(size, memory.method_of(recipe, task.args), TOKENS), harness.timed(
        task.trainer, onednn=True
    ).peak


def main() -> None:
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # so that glibc returns freed tensors, and the peak is the tensors'
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.memory_estimate"], environment)
    transformers.logging.disable_progress_bar()
    met = True
    with tempfile.TemporaryDirectory() as folder:
        rows, rng = Path(folder, "rows.jsonl"), np.random.default_rng(0)
        # Two steps of two passes, so that the last pass runs beside gradients and the optimiser's state.
        lengths = [8, 8, TOKENS, TOKENS]
        rows.write_text("".join(json.dumps({"input_ids": rng.integers(1000, size=n).tolist()}) + "\n" for n in lengths))
        training = "per_device_train_batch_size=2 max_steps=2 train_sampling_strategy=sequential save_strategy=no"
        common = [f"model.name={folder}", f"data.train={rows}", f"packing.budget={TOKENS}"]
        common += [f"training.{word}" for word in (*training.split(), "disable_tqdm=true", f"output_dir={folder}")]
        common += [] if torch.cuda.is_available() else ["training.use_cpu=true"]
        for shape, build in SHAPES.items():
            harness.isolated(lambda build=build: build().bfloat16().save_pretrained(folder))
            for method, words in METHODS.items():
                estimate, measured = harness.isolated(partial(peak, common + words))
                ratio = estimate / measured
                met &= 0.8 <= ratio <= 1.25
                print(f"{shape:26}{method:28}{estimate / 1e6:6,.0f} MB against {measured / 1e6:6,.0f}: {ratio:.2f}")
    sys.exit(not met)


if __name__ == "__main__":
    main()

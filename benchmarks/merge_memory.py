"""The peak memory of ``snugpack merge`` on a random model in bfloat16, by default of Llama 3's 8B shape.

The peak has to stay under twice the largest shard in float32, and under 8 GB. The default needs 33 GB of disk.

python -m benchmarks.merge_memory [--layers 32] [--shard-gb 5]
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from benchmarks import harness
from snugpack.commands.merge import merge
from snugpack.models.shards import write_index
from snugpack.recipe import read_recipe

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
RANK, TRAINED_TOKENS = 16, [5, 6]


def prepare(folder: Path, layers: int, shard_bytes: int) -> tuple[int, int]:
    """Write a base and a LoRA that also trains tokens. Return the base's parameters, and its largest shard's."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **SHAPE))
    model.config.dtype, model.config.architectures = torch.bfloat16, [type(model).__name__]
    model.config.save_pretrained(folder / "base")
    shapes, count = model.state_dict(), model.num_parameters()
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda tensor: 2 * tensor.numel(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    values = (0.02 * torch.randn(1 << 20)).bfloat16()
    for file, names in split.filename_to_tensors.items():
        filled = {name: values.repeat(-(-shapes[name].numel() >> 20))[: shapes[name].numel()] for name in names}
        save_file({name: one.view(shapes[name].shape) for name, one in filled.items()}, folder / "base" / file)
        del filled
    if split.is_sharded:
        write_index(folder / "base" / "model.safetensors.index.json", split.tensor_to_filename)
    rows = dict.fromkeys(("embed_tokens", "lm_head"), TRAINED_TOKENS)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules="all-linear", trainable_token_indices=rows)
    adapter = peft.get_peft_model_state_dict(peft.get_peft_model(model, config), save_embedding_layers=False)
    config.base_model_name_or_path = str(folder / "base")
    config.save_pretrained(str(folder / "adapter"))
    tensors = {name: 0.03 * torch.randn(tensor.shape) for name, tensor in adapter.items()}
    save_file(tensors, folder / "adapter" / "adapter_model.safetensors")
    return count, max(sum(shapes[name].numel() for name in names) for names in split.filename_to_tensors.values())


def measure(folder: Path) -> tuple[float, int, str]:
    """Return the seconds, the whole process's peak memory, and the dtype."""
    harness.peak_resident()  # where the system keeps no peak, this starts the watch
    started = time.perf_counter()
    summary = merge(read_recipe([f"model.name={folder / 'adapter'}"]), None)
    return time.perf_counter() - started, harness.peak_resident(), summary["dtype"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--shard-gb", type=float, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        count, largest = harness.isolated(partial(prepare, folder, options.layers, int(options.shard_gb * 1e9)))
        shards = len(list(folder.glob("base/*.safetensors")))
        seconds, peak, dtype = harness.isolated(partial(measure, folder))
    print(f"{count / 1e9:.1f} billion parameters in {shards} shards, merged into {dtype} in {seconds:.0f} s")
    outcomes = [
        harness.judge("peak, in GB", peak / 1e9, 8, at_most=True),
        harness.judge("peak over the largest shard in float32", peak / (4 * largest), 2, at_most=True),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()

"""Write the files in this folder. They pin what a release stored, so run this only with that release's source.

PYTHONPATH=RELEASE/src:. python tests/release/write.py tests/release/0.1.0
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.words import figures, logged, model_folder, questions, write_rows

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = ["model.name=base", "training.use_cpu=true", "training.learning_rate=0.01", "training.max_steps=4"]
COMMON += ["training.per_device_train_batch_size=3", "training.save_steps=2"]
RUNS = {
    "sft": [*COMMON, "data.train=rows.jsonl", "data.chat=true", "packing.order=grouped"],
    "dpo": [*COMMON, "task=dpo", "data.train=pairs.jsonl", "data.eval_share=0.25"],
    "gist": [*COMMON, "task=gist", "data.train=sgd/train.json", "gist.reconstruct=0.5"],
}
USES = {
    "prompt style": ["generate", "model.name=sft/checkpoint-2", "prompt=hello", "generate.max_new_tokens=6"],
    "packs": ["train", *COMMON, "data.train=packs.parquet", "training.output_dir=packs"],
    "gist record": ["gist", "eval", "model.name=gist/checkpoint-2", "data.train=sgd", "generate.max_new_tokens=4"],
    "gist file": ["gist", "call", "model.name=gist/checkpoint-2", "gist.file=gists.safetensors", "prompt=a table"],
    "converted SGD": ["plan", *RUNS["gist"]],
}
USES["gist file"] += ["function=book_table", "generate.max_new_tokens=8"]


def use(name):
    return {key: value for key, value in figures(*USES[name]).items() if key != "seconds"}


def main(folder):
    examples = Path("examples").absolute()
    folder.mkdir()
    os.chdir(folder)
    model_folder(Path("base"), **SMALL, num_key_value_heads=1, max_position_embeddings=2048, attention_dropout=0.2)
    write_rows(Path("rows.jsonl"), questions(10))
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in questions(8)]
    write_rows(Path("pairs.jsonl"), pairs)
    figures("gist", "convert", examples / "sgd", "--out", "sgd", "--use_index", "--json_instruction", "--add_prompt=v1")
    figures("pack", "model.name=base", "data.train=rows.jsonl", "data.max_length=40", "pack.out=packs.parquet")
    expected = {}
    for name, words in RUNS.items():
        figures(
            "train",
            *words,
            f"training.output_dir={name}",
            "packing.budget=1024" if name == "gist" else "packing.budget=50",
        )
        expected[name] = logged(Path(name))
        for path in Path(name).iterdir():
            if path.name not in ("checkpoint-2", "reference.safetensors", "recipe.yaml"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        Path(name, "checkpoint-2", "training_args.bin").unlink()
    tools = f"tools={examples / 'gist-tools.json'}"
    figures("gist", "compress", "model.name=gist/checkpoint-2", tools, "gist.file=gists.safetensors")
    expected |= {name: use(name) for name in USES}
    shutil.rmtree("packs")
    shutil.rmtree("gist/checkpoint-2/predictions")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Write the folders beside this file. They pin what a release stored, so run this only with that release's source.

PYTHONPATH=RELEASE/src:. python tests/release/write.py ca9cf97
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForMaskedLM

from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.words import figures, logged, model_folder, questions, write_rows

HERE = Path(__file__).absolute().parent
EXAMPLES = HERE.parents[1] / "examples"
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = ["model.name=base", "training.use_cpu=true", "training.learning_rate=0.01", "training.max_steps=4"]
COMMON += ["training.per_device_train_batch_size=3", "training.save_steps=2"]
HELD_OUT = "data.eval_share=0.25"
FINISHED = "classify"  # the run whose result is kept beside its checkpoint


@dataclass(frozen=True)
class Release:
    runs: dict[str, list[str]]  # each is resumed from its second step
    uses: dict[str, list[str]]  # commands that open a stored file
    conversion: list[str]
    more_inputs: Callable[[], None] = lambda: None


def uses(gist_run, call_tokens):
    call = ["gist", "call", "model.name=gist/checkpoint-2", "gist.file=gists.safetensors", "prompt=a table"]
    return {
        "prompt style": ["generate", "model.name=sft/checkpoint-2", "prompt=hello", "generate.max_new_tokens=6"],
        "packs": ["train", *COMMON, "data.train=packs.parquet", "training.output_dir=packs"],
        "gist record": ["gist", "eval", "model.name=gist/checkpoint-2", "data.train=sgd", "generate.max_new_tokens=4"],
        "gist file": [*call, "function=book_table", f"generate.max_new_tokens={call_tokens}"],
        "converted SGD": ["plan", *gist_run],
    }


def encoder_and_images():
    from tests.diffusion.tiny import pipeline, write_images

    tiny_encoder("bert", AutoModelForMaskedLM, **SMALL).save_pretrained("encoder")
    tiny_tokenizer().save_pretrained("encoder")
    labels = ["praise", "blame", "neither"]
    write_rows(Path("labelled.jsonl"), [{"text": f"film w{n} w{n + 1}", "label": labels[n % 3]} for n in range(12)])
    pipeline("pixel", width=4).save_pretrained("unet")
    write_images(Path("images"), [(8, 8)] * 5 + [(12, 8)] * 4 + [(8, 12)] * 3)


TEXT = {
    "sft": [*COMMON, "data.train=rows.jsonl", "data.chat=true", "packing.order=grouped"],
    "dpo": [*COMMON, "task=dpo", "data.train=pairs.jsonl", HELD_OUT],
    "gist": [*COMMON, "task=gist", "data.train=sgd/train.json", "gist.reconstruct=0.5"],
}
NAMED_GISTS = [*TEXT["gist"], "data.train=sgd/train.json,sgd/dev.json", "gist.keep_names=true", HELD_OUT]
ENCODER = [*COMMON, "model.name=encoder", "data.train=labelled.jsonl", HELD_OUT]
IMAGES = ["task=diffusion", "model.name=unet", "data.train=images", "diffusion.pictures.count=0"]
RELEASES = {
    "0.1.0": Release(TEXT, uses(TEXT["gist"], 8), ["--use_index", "--json_instruction", "--add_prompt=v1"]),  # f5aeebe
    "ca9cf97": Release(
        runs={
            "sft": [*TEXT["sft"], HELD_OUT],
            "dpo": [*TEXT["dpo"], "model.lora.rank=2"],
            "gist": NAMED_GISTS,
            "mlm": [*ENCODER, "task=mlm", "mlm.probability=0.5"],
            "classify": [*ENCODER, "task=classify", "model.lora.rank=2"],
            "diffusion": [*COMMON, *IMAGES, HELD_OUT],
        },
        uses=uses(NAMED_GISTS, 48) | {"classes": ["eval", "model.name=classify", "data.eval=labelled.jsonl"]},
        conversion=["--other_functions=1", "--no_calls"],
        more_inputs=encoder_and_images,
    ),
}


def use(words):
    return {key: value for key, value in figures(*words).items() if key != "seconds"}


def write_inputs(release):
    model_folder(Path("base"), **SMALL, num_key_value_heads=1, max_position_embeddings=2048, attention_dropout=0.2)
    write_rows(Path("rows.jsonl"), questions(10))
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in questions(8)]
    write_rows(Path("pairs.jsonl"), pairs)
    figures("gist", "convert", EXAMPLES / "sgd", "--out", "sgd", *release.conversion)
    figures("pack", "model.name=base", "data.train=rows.jsonl", "data.max_length=40", "pack.out=packs.parquet")
    release.more_inputs()


def write_run(name, words):
    budget = {"gist": 2048, "diffusion": 256}.get(name, 50)
    figures("train", *words, f"training.output_dir={name}", f"packing.budget={budget}")
    losses = logged(Path(name))
    kept = ["checkpoint-2", "reference.safetensors", "recipe.yaml"]
    if name == FINISHED:
        kept += ["adapter_config.json", "adapter_model.safetensors", "snugpack_head.json"]
        kept += ["tokenizer.json", "tokenizer_config.json"]
    for path in Path(name).iterdir():
        if path.name not in kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for unread in "training_args.bin", "README.md":
        Path(name, "checkpoint-2", unread).unlink(missing_ok=True)
    for config in Path(name).rglob("adapter_config.json"):  # its base's path is absolute, and the folder has to move
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    return losses


def main(name):
    release = RELEASES[name]
    (HERE / name).mkdir()
    os.chdir(HERE / name)
    write_inputs(release)
    expected = {run: write_run(run, words) for run, words in release.runs.items()}
    tools = f"tools={EXAMPLES / 'gist-tools.json'}"
    figures("gist", "compress", "model.name=gist/checkpoint-2", tools, "gist.file=gists.safetensors")
    expected |= {stored: use(words) for stored, words in release.uses.items()}
    shutil.rmtree("packs")
    shutil.rmtree("gist/checkpoint-2/predictions")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])

"""A short run of each task, with dropout wherever the task has it, so that a wrong random state shows."""

import json

from transformers import AutoModelForMaskedLM

from snugpack.gist.data.toy import toy_records
from tests.encoders import tiny_encoder, tiny_tokenizer
from tests.words import model_folder, questions, write_rows

_COMMON = "max_steps=8 save_steps=3 per_device_train_batch_size=2 learning_rate=0.01 use_cpu=true"
_HELD_OUT = "data.eval_share=0.2 training.eval_strategy=epoch"
RUNS = {
    "sft": f"model.name=llama data.train=rows.jsonl {_HELD_OUT} training.logging_steps=2 training.save_total_limit=1",
    "lora": "model.name=llama data.train=rows.jsonl model.init=random model.lora.rank=2 model.lora.merge=true",
    "stream": "model.name=llama data.train=rows.jsonl data.streaming=true training.gradient_accumulation_steps=2",
    "dpo": "task=dpo model.name=llama data.train=pairs.jsonl",
    "mlm": "task=mlm model.name=bert data.train=reviews.jsonl mlm.probability=0.5",
    "classify": f"task=classify model.name=bert data.train=reviews.jsonl {_HELD_OUT} training.save_strategy=epoch",
    "gist": "task=gist model.name=llama data.train=calls.json gist.reconstruct=0.5",
    "diffusion": "task=diffusion model.name=sd data.train=images model.lora.rank=2 diffusion.pictures.count=0",
}


def words(run, out):
    common = [f"training.{word}" for word in _COMMON.split()]
    return ["train", *common, "generate.before_and_after=0", *RUNS[run].split(), f"training.output_dir={out}"]


def prepare(folder):
    """Write the models and data that the runs name."""
    from tests.diffusion import tiny

    model_folder(folder / "llama", attention_dropout=0.2, max_position_embeddings=2048)
    tiny_encoder("bert", AutoModelForMaskedLM, hidden_dropout_prob=0.2).save_pretrained(folder / "bert")
    tiny_tokenizer().save_pretrained(folder / "bert")
    tiny.pipeline("sd1").save_pretrained(folder / "sd")
    tiny.write_images(folder / "images", tiny.SIZES[:5])
    rows = questions(9)
    write_rows(folder / "rows.jsonl", rows)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows]
    write_rows(folder / "pairs.jsonl", pairs)
    write_rows(folder / "reviews.jsonl", [{"text": f"good w{n} film w{n % 3}", "label": n % 2} for n in range(9)])
    (folder / "calls.json").write_text(json.dumps(list(toy_records(7, "train"))))
    return folder

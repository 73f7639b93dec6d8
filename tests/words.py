"""A small tokenizer and model folder that need no download, and the command line in this process."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from snugpack.cli import app
from tests.oracle import tiny_model

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["</s>", "<s>", "<|start|>", "<|stop|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        ["system user assistant what is the answer to question number yes no hello"] * 9, trainer
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def small_tokenizer(template=CHATML):
    """It adds a start token by itself, and its pad token is its end token."""
    backend = Tokenizer.from_str(_backend())
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def model_folder(folder, name="llama", template=CHATML, **changes):
    tiny_model(name, vocab_size=320, eos_token_id=0, **changes).save_pretrained(folder)
    small_tokenizer(template).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def questions(count):
    return [
        {"prompt": f"what is the answer to question {n}?", "completion": " yes" * (1 + n % 4)} for n in range(count)
    ]


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def figures(*words):
    result = command(*words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*words):
    result = command(*words)
    assert result.exit_code == 1 and result.stderr.count("Error:") == 1, result.output
    return result.stderr.partition("Error: ")[2]


def logged(folder, name="loss"):
    return [
        entry[name] for entry in json.loads((folder / "trainer_state.json").read_text())["log_history"] if name in entry
    ]


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path

"""The template and its variables go from the settings to training, the saved model and ``generate``."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.data.test_templates import RESULT, TOOLS, assistant, user
from tests.words import CHATML, command, figures, model_folder, refusal, write_rows

STYLED = "{{ style | default('plain') }}:{{ mood }}:" + CHATML
STEP = "training.max_steps=1", "training.use_cpu=true"


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"model.name={model_folder(tmp_path / 'base')}"


def trained_text(*settings):
    from pyarrow import parquet

    Path("packs.parquet").unlink(missing_ok=True)
    assert command("pack", *settings, "pack.max_per_pack=1").exit_code == 0
    return [row["input_ids"] for row in parquet.read_table("packs.parquet").to_pylist()]


def test_stock_callers_and_generate_get_the_form_that_was_trained(base, tmp_path):
    (tmp_path / "styled.jinja").write_text(STYLED, encoding="utf-8-sig")
    messages = [user("q"), assistant("I will look.", "Oban", "Wick"), RESULT, RESULT, assistant("a")]
    write_rows(tmp_path / "a.jsonl", [{"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}}])
    style = "it's {{ 1 + 1 }} %}"
    settings = base, "data.train=a.jsonl", "data.chat_template=styled.jinja", f"data.template_args.style={style}"
    figures("train", *settings, *STEP, "training.output_dir=out")
    saved = AutoTokenizer.from_pretrained("out")
    assert trained_text(*settings) == [saved.apply_chat_template(messages, tools=TOOLS)["input_ids"][:-1]]
    assert (
        saved.apply_chat_template([user("q")], style="dry", tokenize=False) == "dry:calm:<s><|start|>user\nq<|stop|>\n"
    )
    answer = figures("generate", "model.name=out", "prompt=q", "generate.max_new_tokens=1")
    assert json.dumps(f"{style}:calm:<s><|start|>user\nq<|stop|>\n<|start|>assistant\n") in json.dumps(answer)


def test_another_models_template_makes_prompts_into_chats(base, tmp_path):
    model_folder(tmp_path / "other", template=STYLED)
    write_rows(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}])
    expected = AutoTokenizer.from_pretrained("other").apply_chat_template([user("q"), assistant("a")])["input_ids"][:-1]
    for name in "other", "other/chat_template.jinja":
        assert trained_text(base, "data.train=a.jsonl", f"data.chat_template={name}") == [expected]


def test_a_processors_template_is_used_and_follows_a_change(base, tmp_path):
    from snugpack.models.chat import choose_template
    from snugpack.settings.model import Model

    file = tmp_path / "base" / "chat_template.json"
    file.write_text(json.dumps({"chat_template": STYLED}))
    tokenizer = AutoTokenizer.from_pretrained("base")
    choose_template(tokenizer, Model(name="base"), None)
    assert tokenizer.chat_template == STYLED
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained("base")
    assert json.loads(file.read_text()) == {"chat_template": CHATML}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.chat_template=missing.jinja", "Cannot load data.chat_template=missing.jinja"),
        ("data.chat_template=base/config.json", "has no chat template"),
        ("data.template_args.tokenize=true", "'tokenize' cannot be set"),
    ],
)
def test_a_wrong_template_setting_is_named(base, tmp_path, setting, message):
    write_rows(tmp_path / "a.jsonl", [{"messages": [user("q"), assistant("a")]}])
    assert message in refusal("pack", base, "data.train=a.jsonl", setting)

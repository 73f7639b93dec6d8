import pytest

from tests.words import figures, model_folder, small_tokenizer, write_rows

# Like Qwen3.5's, it marks only the turn being written, so that each turn has a path of its own.
REWRITING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ 'hello ' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|stop|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\nhello {% endif %}"
)


def test_a_chat_with_a_path_for_each_turn_is_compared_with_one_row(tmp_path):
    turns = [("user", "what is the answer?"), ("assistant", "the answer is yes")] * 5
    messages = [{"role": role, "content": content} for role, content in turns]
    words = [
        f"model.name={model_folder(tmp_path / 'base', 'lfm2', REWRITING)}",
        f"data.train={write_rows(tmp_path / 'chats.jsonl', [{'messages': messages}])}",
    ]
    planned = figures("plan", *words)["computed_tokens"]
    tokenizer = small_tokenizer(REWRITING)
    one_row = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert planned["off"] == pytest.approx(len(one_row), abs=2)  # a word may be cut in two where the answer starts
    assert planned["off"] < planned["tree"] < planned["flat"] / 2
    run = figures("train", *words, f"training.output_dir={tmp_path / 'run'}", "training.max_steps=1")
    assert run["work_saved"] == pytest.approx(1 - planned["tree"] / planned["off"])

"""``generate`` and ``eval`` on prompts with pictures."""

import shutil
from pathlib import Path

import pytest

from tests.pictures.kit import chat, load_model, load_processor, picture, stock_row
from tests.words import figures, refusal, write_rows


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_answers_and_losses_are_the_stock_models_with_the_stock_processor(base, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("0.png")
    messages, model, processor = chat([0, "what is"], "yes"), load_model(base(name)), load_processor(base(name))
    words = f"model.name={base(name)}", "generate.max_new_tokens=5"
    rows = f"data.eval={write_rows(Path('rows.jsonl'), [{'messages': messages}])}"
    assert figures("eval", *words, rows)["loss"] == pytest.approx(
        model(**stock_row(processor, messages)).loss.item(), 1e-4
    )
    prompt = processor.apply_chat_template(messages[:1], add_generation_prompt=True)
    asked = processor(text=prompt, images=[picture(0)], add_special_tokens=False, return_tensors="pt")
    expected = processor.decode(model.generate(**asked, max_new_tokens=5)[0, asked["input_ids"].shape[1] :])
    assert figures("generate", *words, "prompt=what is", "generate.image=0.png")["completion"] == expected
    assert figures("generate", *words, rows)["rows"][0]["completion"] == expected
    assert "absent.png" in refusal("generate", *words, "prompt=what is", "generate.image=absent.png")


def test_a_run_has_the_start_token_that_the_processor_adds_and_answers_about_its_pictures(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("0.png")
    folder, messages = shutil.copytree(base("llava"), tmp_path / "base"), chat([0, "what is"], "yes")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ bos_token }}", ""))  # as LLaVA's own
    words = f"model.name={folder}", f"data.train={write_rows(Path('rows.jsonl'), [{'messages': messages}])}"
    result = figures("train", *words, "training.max_steps=1", "training.use_cpu=true", "packing.budget=64")
    (shown,), processor = result["answers"], load_processor(folder)
    assert shown["prompt"] == "<s><|start|>user\n[picture]what is<|stop|>\n<|start|>assistant\n"
    asked = processor.apply_chat_template(
        messages[:1], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    written = load_model(folder).generate(**asked, max_new_tokens=4)[0, asked["input_ids"].shape[1] :]
    assert shown["before"].startswith(processor.decode(written).rstrip("\ufffd"))


def test_the_cache_notices_another_working_folder(base, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat([0, "what is"], "yes")}])
    losses = []
    for number in 0, 1:
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        picture(number).save("0.png")
        losses.append(figures("eval", f"model.name={base('llava')}", f"data.eval={rows}")["loss"])
    assert losses[0] != losses[1]

"""``generate`` and ``eval`` on prompts with pictures."""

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

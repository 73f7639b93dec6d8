"""What a row means under default settings: its side texts, its grade, its blanks and its markup."""

import pytest

from snugpack import SnugpackError
from snugpack.data.examples import Plain
from tests.data.readings import assistant, example, examples, learnt, reading, user
from tests.words import small_tokenizer

SIDES = {"system": "Be brief.", "context": "The code is 7.", "input": "the door", "reasoning": "It says 7."}


def texts(folder, rows, **settings):
    store = reading(folder, rows, **settings).store()
    return [small_tokenizer().decode(path.tokens) for index in range(len(store)) for path in store.paths(index)]


def answers(folder, rows, **settings):
    return [own[0].messages[-1]["content"] for own in examples(folder, rows, **settings)]


def graded(column, *pairs, prompt=None):
    return [{"prompt": prompt or f"q{n}", "answer": answer, column: value} for n, (answer, value) in enumerate(pairs)]


def test_a_prompt_goes_through_the_template_only_if_the_model_has_one(tmp_path):
    row = {"question": "one?", "answer": "two"}
    chat = small_tokenizer().apply_chat_template([user("one?"), assistant("two")], tokenize=False)
    assert texts(tmp_path, [row]) == [chat.rstrip()]
    assert texts(tmp_path, [row], template="") == texts(tmp_path, [row], chat=False) == ["<s>one?two</s>"]


@pytest.mark.parametrize("ending", ["", "<|stop|>", "<|stop|>\n", "</s>"])
def test_templated_text_is_neither_wrapped_nor_ended_again(ending, tmp_path):
    prompt = small_tokenizer().apply_chat_template([user("one?")], tokenize=False, add_generation_prompt=True)
    expected = f"{prompt.removeprefix('<s>')}two<|stop|>"
    for row in {"prompt": prompt, "answer": "two" + ending}, {"messages": [user("one?"), assistant("two" + ending)]}:
        assert [text.removeprefix("<s>") for text in texts(tmp_path, [row])] == [expected]
    assert texts(tmp_path, [{"text": f"{expected}\n"}]) == [f"<s>{expected}"]


@pytest.mark.parametrize("chat", [None, False])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which code?", "answer": "7"},
        {"instruction": "Which code?", "output": "7"},
        {"messages": [user("Which code?"), assistant("7")]},
        {"messages": [{"role": "system", "content": "You help."}, user("Which code?"), assistant("7")]},
        {"text": "Which code? 7"},
    ],
    ids=lambda row: "+".join(row),
)
def test_side_texts_reach_the_sample_once_in_every_layout(row, chat, tmp_path, caplog):
    (text,) = texts(tmp_path, [row | SIDES], chat=chat)
    assert [text.count(side) for side in SIDES.values()] == [1] * 4 and "not used" not in caplog.text
    (taught,) = learnt(reading(tmp_path, [row | SIDES], chat=chat).store())
    assert "It says 7." in taught and ("text" in row or "Be brief." not in taught)
    assert not any(side in texts(tmp_path, [row | SIDES], chat=chat, ignore=list(SIDES))[0] for side in SIDES.values())


def test_a_plain_prompt_keeps_its_ending_and_a_context_that_it_holds_is_not_repeated(tmp_path):
    row = {"prompt": "Which?\n", "answer": "7"}
    assert example(tmp_path, row | SIDES, chat=False).prompt == "Be brief.\n\nThe code is 7.\n\nWhich?\n\nthe door\n"
    inside = {"prompt": "The code is 7. Which?", "context": "The code is 7.", "answer": "7"}
    assert example(tmp_path, inside, chat=False) == Plain(inside["prompt"], "7")


@pytest.mark.parametrize("chat", [None, False])
def test_both_sides_of_a_pair_get_them_and_reasoning_names_its_side(chat, tmp_path):
    pair = {"prompt": "Which?", "chosen": "7", "rejected": "8", "system": "Be brief.", "context": "The code is 7."}
    sides = texts(tmp_path, [pair | {"chosen_reasoning": "It says so."}], pairs=True, chat=chat)
    assert [[text.count(own) for own in ("Be brief.", "code is 7.", "says so")] for text in sides] == [
        [1, 1, 1],
        [1, 1, 0],
    ]
    with pytest.raises(SnugpackError, match=r"data\.ignore=reasoning"):
        examples(tmp_path, [pair | {"reasoning": "7 is right."}], pairs=True, chat=chat)


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        (graded("label", ("4", 1), ("Go away.", 0), prompt="2+2?"), ["4"]),
        (graded("label", ("Four.", "True"), ("Go away.", "false"), ("Six.", True)), ["Four.", "Six."]),
        (graded("reward", ("Four.", 1.0), ("Five.", 0.0), ("Six.", None)), ["Four.", "Six."]),
        (graded("Feedback", ("Four.", "good"), ("Five.", "bad")), ["Four."]),
        (graded("score", ("Four.", 1), ("Five.", -1)), ["Four."]),
        (graded("label", ("Four.", "chosen"), ("Five.", "rejected"), prompt="2+2?"), ["Four."]),
        (graded("Correct?", ("Four.", "Y"), ("Five.", "N")), ["Four."]),
        (graded("isAccepted", ("Four.", True), ("Five.", False)), ["Four."]),
        (graded("status", ("Four.", "approved"), ("Five.", "rejected")), ["Four."]),
        (graded("metadata", ("Four.", {"reward": 1}), ("Five.", {"reward": 0})), ["Four."]),
        ([{"prompt": "q", "answer": name, "split": name} for name in ("train", "test", "dev")], ["train"]),
    ],
)
def test_answers_that_are_plainly_marked_as_bad_or_held_out_are_left_out(rows, kept, tmp_path):
    assert answers(tmp_path, rows) == kept


@pytest.mark.parametrize(
    "rows",
    [
        graded("label", *[("It is positive.", 1), ("It is negative.", 0)] * 2),
        graded("label", ("spam", 1), ("ham", 0)),
        graded("label", ("No, it is odd.", False), ("Yes, 2 is.", True), ("No, 3 is odd.", False)),
        graded("difficulty_score", ("Four.", 1), ("Five.", 3)),
        graded("status", ("Four.", "open"), ("Five.", "closed")),
        graded("label", ("no", False), ("yes", True), ("no", False)),
        graded("label", ("A match report.", 0), ("A poll.", 1), ("A merger.", 2)),
        graded("label", ("A match report.", "sport"), ("A poll.", "politics")),
        graded("rating", ("1 star", 1), ("I give it 4 stars.", 4)),
        graded("rating", ("Four.", 5), ("Five.", 5)),
        graded("feedback", ("Four.", "Checked by the second reader."), ("Five.", "Clear.")),
    ],
)
def test_a_column_of_classes_is_not_taken_for_a_grade(rows, tmp_path):
    assert answers(tmp_path, rows) == [row["answer"] for row in rows]


@pytest.mark.parametrize(
    ("column", "low", "high"), [("rating", 2, 5), ("reward", -0.3, 0.8), ("label", 0, 1), ("quality_score", "1", "9")]
)
def test_a_grade_in_doubt_stops_the_run_and_either_setting_settles_it(column, low, high, tmp_path):
    rows = graded(column, ("Four, I think.", high), ("Go away now.", low), ("It is six.", high))
    with pytest.raises(
        SnugpackError, match=rf"row 2: {column} is {low}.*data\.at_least\.{column}=.*data\.ignore={column}"
    ):
        examples(tmp_path, rows)
    assert len(answers(tmp_path, rows, ignore=column)) == 3
    assert answers(tmp_path, rows, at_least={column: float(high)}) == ["Four, I think.", "It is six."]
    with pytest.raises(SnugpackError, match="no such column"):
        examples(tmp_path, rows, at_least={"grde": 1})


@pytest.mark.parametrize(
    ("row", "pairs"),
    [
        ({"prompt": "q", "answer": " "}, False),
        ({"instruction": "q", "output": "", "reasoning": "Hm."}, False),
        ({"messages": [user("q"), assistant(""), user("Well?"), assistant("a")]}, False),
        ({"prompt": "q", "chosen": "a", "rejected": ""}, True),
    ],
)
@pytest.mark.parametrize("chat", [None, False])
def test_a_blank_answer_is_a_bad_row_wherever_it_stands(row, pairs, chat, tmp_path):
    with pytest.raises(SnugpackError, match="row 1: an answer is empty"):
        examples(tmp_path, [row], pairs=pairs, chat=chat)
    assert examples(tmp_path, [row], pairs=pairs, chat=chat, blank_answers=True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Where is the <ref-object>?", "answer": "<bbox>", "objects": {"ref": ["boat"]}}, "name or a box"),
        ({"prompt": "<video>What happens?", "answer": "A boat sails."}, "stands for video"),
        ({"prompt": "What is said? <audio>", "answer": "Hello."}, "stands for audio"),
        ({"prompt": "<|image_1|>\nWhich bird?", "answer": "A heron."}, "1 image placeholders"),
        ({"prompt": "Which bird? <image>", "answer": "A heron."}, "1 image placeholders"),
        ({"prompt": "<img>absent.png</img>Which bird?", "answer": "A heron."}, "there is no image"),
        ({"question": "Which is a bird?", "choices": ["cod", "heron"], "answer": 1}, "does not show the choices"),
    ],
)
@pytest.mark.parametrize("template", [None, ""])
def test_markup_that_stands_for_something_else_is_never_learnt(row, message, template, tmp_path):
    with pytest.raises(SnugpackError, match=message):
        examples(tmp_path, [row], template=template)


def test_tags_that_are_what_a_text_is_about_stay_text(tmp_path):
    rows = [{"prompt": "What do <video> and <bbox> do in <img>x</img>?", "answer": "<video>a.mp4</video> plays."}]
    assert rows[0]["prompt"] in texts(tmp_path, rows)[0]


def test_other_programs_markers_take_their_pictures_at_the_size_that_is_asked_for(tmp_path):
    from io import BytesIO

    from PIL import Image

    for name, size in ("a", (40, 20)), ("b", (8, 8)):
        Image.new("RGB", size).save(tmp_path / f"{name}.png")

    def sizes(row, **settings):
        pictures = example(tmp_path, {**row, "answer": "yes"}, **settings).pictures
        return [Image.open(BytesIO(one) if isinstance(one, bytes) else one).size for one in pictures]

    numbered = {"question": "Is <image 2> in <image 1>?", "image_1": "a.png", "image_2": "b.png"}
    assert sizes(numbered) == [(8, 8), (40, 20)] and sizes(numbered, max_pixels=200) == [(8, 8), (20, 10)]
    assert sizes({"question": "<img>a.png</img> A bird?"}) == [(40, 20)]
    part = {"type": "image", "image": "a.png"}
    asked = [
        {**part, "max_pixels": 50},
        {**part, "resized_width": 10, "resized_height": 30},
        {**part, "min_pixels": 3200},
    ]
    assert sizes({"question": asked}) == [(10, 5), (10, 30), (80, 40)]
    assert sizes({"question": [part, {"type": "text", "text": "<image>\nA bird?"}]}) == [(40, 20)]


def test_a_clean_file_says_nothing(tmp_path, caplog):
    rows = [{"id": n, "dialogue_id": n // 2, "source": "web", "question": f"q{n}", "answer": "a"} for n in range(4)]
    assert len(reading(tmp_path, rows).store()) == 4 and not caplog.text


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("toxicity_score", (0, 1, 0)),
        ("label", ("good", "bad", "ok")),
        ("label", (0.9, 0.05, 0.5)),
        ("feedback", ("positive", "negative", "positive")),
        ("rating (1-5)", ("5/5", "1/5", "4/5")),
        ("grade", ("A", "F", "B")),
    ],
)
def test_a_grade_whose_scale_or_direction_is_not_known_stops_the_run(column, values, tmp_path):
    rows = graded(column, *zip(("Four, I think.", "Go away now.", "It is six."), values, strict=True))
    with pytest.raises(SnugpackError, match=r"may mark a bad answer.*data\.ignore="):
        examples(tmp_path, rows)


@pytest.mark.parametrize("answer", ["\u200b", "</s>", "<|im_end|>", "<think>Hm.</think>"])
def test_an_answer_that_only_looks_like_one_is_blank(answer, tmp_path):
    with pytest.raises(SnugpackError, match="an answer is empty"):
        examples(tmp_path, [{"prompt": "q", "answer": answer}])


def test_another_models_end_token_is_not_learnt_before_this_ones(tmp_path):
    assert texts(tmp_path, [{"text": "[INST] Hi [/INST] Yo<|eot_id|>"}]) == ["<s>[INST] Hi [/INST] Yo</s>"]
    assert texts(tmp_path, [{"prompt": "q", "answer": "Yo<|endoftext|>"}])[0].endswith("\nYo<|stop|>")

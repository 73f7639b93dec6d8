import pytest

from snugpack import SnugpackError
from snugpack.data.examples import Chat, Plain
from snugpack.settings.data import Columns
from tests.data.readings import assistant, examples, learnt, reading, user
from tests.words import CHATML

PROMPT = [user("q1"), assistant("a1"), user("q2")]
GOOD, BAD = [assistant("good")], [assistant("bad")]
HH = "\n\nHuman: q1\n\nAssistant: a1\n\nHuman: q2\n\nAssistant:"
REWRITING = CHATML.replace("{{ m.content }}", "{{ 'NOW ' if loop.last and m.role == 'user' }}{{ m.content }}")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}, {}),
        ({"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}, {}),
        ({"prompt": PROMPT, "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}, {}),
        ({"prompt": PROMPT[:2], "chosen": PROMPT[2:] + GOOD, "rejected": PROMPT[2:] + BAD}, {}),
        ({"messages": PROMPT + GOOD, "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}, {}),
        ({"messages": PROMPT + GOOD, "chosen": "good", "rejected": "bad"}, {}),
        ({"input": {"messages": PROMPT, "tools": []}, "preferred_output": GOOD, "non_preferred_output": BAD}, {}),
        ({"conversations": PROMPT, "chosen": {"from": "gpt", "value": "good"}, "rejected": BAD[0]}, {}),
        ({"instruction": "q2", "history": [["q1", "a1"]], "chosen": "good", "rejected": "bad"}, {}),
        ({"chosen_messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD}, {}),
        ({"messages": PROMPT + GOOD, "rejected_response": "bad"}, {}),
        ({"messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD}, {}),
        ({"messages": PROMPT + GOOD, "worse": "bad"}, {"columns": Columns(chosen="messages", rejected="worse")}),
        ({"query": "q2", "history": [["q1", "a1"]], "response": "good", "rejected_response": "bad"}, {"chat": True}),
        ({"chosen": f"{HH} good", "rejected": f"{HH} bad"}, {"chat": True}),
    ],
)
def test_every_layout_of_a_pair_gives_the_same_two_chats_without_a_notice(tmp_path, caplog, row, settings):
    (pair,) = examples(tmp_path, [row], pairs=True, **settings)
    assert pair == (Chat(PROMPT + GOOD, context=3), Chat(PROMPT + BAD, context=3))
    assert not caplog.text


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [(HH, " I can help.", " I cannot."), ("The sky is", " blue.", " black."), ("天是", "蓝的", "绿的")],
)
def test_two_texts_part_at_the_last_speaker_or_word_that_they_share(tmp_path, prompt, chosen, rejected):
    rows = [{"chosen": prompt + chosen, "rejected": prompt + rejected}]
    (pair,) = examples(tmp_path, rows, pairs=True, template="")
    assert pair == (Plain(prompt, chosen), Plain(prompt, rejected))
    ((with_template, _),) = examples(tmp_path, rows, pairs=True)
    if prompt == HH:
        assert with_template.messages[-1] == assistant(chosen.strip())
    else:
        assert with_template == pair[0]


def test_a_prompt_that_both_answers_repeat_is_read_once(tmp_path, caplog):
    (pair,) = examples(
        tmp_path, [{"prompt": "It is", "chosen": "It is so", "rejected": "It is not"}], pairs=True, chat=False
    )
    assert pair == (Plain("It is", " so"), Plain("It is", " not"))
    assert not caplog.text


def test_an_answer_that_only_calls_a_tool_is_a_call(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    request = {"messages": [user("q")], "tools": [{"name": "f"}]}
    row = {"input": request, "preferred_output": [{"role": "assistant", "tool_calls": [call]}], "rejected": BAD}
    ((chosen, rejected),) = examples(tmp_path, [row], pairs=True)
    assert chosen.messages == [user("q"), assistant("", tool_calls=[call])]
    assert chosen.tools == rejected.tools == [{"type": "function", "function": {"name": "f"}}]


def parting(second=("Bye.", "Bye.")):
    sides = zip(("chosen", "rejected"), ("KIND", "RUDE"), second, strict=True)
    return {side: [*PROMPT, assistant(first), user("q3"), assistant(last)] for side, first, last in sides}


def test_a_pair_is_scored_from_its_first_difference(tmp_path):
    store = reading(tmp_path, [parting()], pairs=True).store()
    assert learnt(store) == ["KIND<|stop|>Bye.<|stop|>", "RUDE<|stop|>Bye.<|stop|>"]


def test_where_each_turn_has_a_path_a_pair_may_differ_in_one(tmp_path, caplog):
    store = reading(tmp_path, [parting()], pairs=True, template=REWRITING).store()
    assert learnt(store) == ["KIND<|stop|>", "RUDE<|stop|>"]
    assert "scored only up to their last difference" in caplog.text
    with pytest.raises(SnugpackError, match="row 1: the two sides differ in several turns"):
        reading(tmp_path, [parting(("x", "y"))], pairs=True, template=REWRITING).store()


def test_a_pair_of_equal_answers_is_skipped_and_one_without_two_is_a_bad_row(tmp_path, caplog):
    longer = [*PROMPT, *GOOD, user("q3"), *BAD]
    rows = [{"chosen": PROMPT + GOOD, "rejected": other} for other in (PROMPT + BAD, PROMPT + GOOD, longer)]
    with pytest.raises(SnugpackError, match="row 3: one side has no answer"):
        reading(tmp_path, rows, pairs=True).store()
    assert learnt(reading(tmp_path, rows, pairs=True, bad_rows="skip").store()) == ["good<|stop|>", "bad<|stop|>"]
    assert "identical, or cut off by data.max_length (1): row 2" in caplog.text


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"chosen": "good", "rejected": "bad"}, "no start in common"),
        ({"chosen": GOOD, "rejected": BAD}, "there is no prompt"),
        ({"messages": PROMPT[:2], "chosen": "good", "rejected": "bad"}, "neither the chosen nor the rejected"),
    ],
)
def test_a_pair_without_a_prompt_stops_the_run(tmp_path, row, problem):
    with pytest.raises(SnugpackError, match=f"row 1: .*{problem}"):
        examples(tmp_path, [row], pairs=True)

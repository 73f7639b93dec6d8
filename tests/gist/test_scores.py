import json

import pytest

from snugpack import SnugpackError
from snugpack.gist.data.records import read_record
from snugpack.gist.inference.scores import judge, summarise
from tests.gist.kit import TABLE

# As another converter writes it: no `names`, and `parameters` as a string.
RECORD = {
    "uid": "7:2",
    "instruction": TABLE.as_json("A restaurant"),
    "input": "USER: Two at noon",
    "output": '{"s1":"noon","s3":"s3.2"}',
    "parameters": json.dumps({"time": ["noon", "12 pm"], "seats": ["2"]}),
}
OUTPUTS = [
    ('{ "s1": "noon", "s3": "s3.2" }', True, True, False),
    ('{"s3": "s3.2", "s1": "12 pm"}', True, True, False),
    ('{"s1": "noon", "s3": "s3.1"}', False, False, False),
    ('{"s3": "s3.2"}', False, True, False),
    ('{"s1": "noon", "s3": "s3.2", "s13": "dontcare"}', False, True, False),
    ('{"s1": "noon", "s3": "s3.9"}', False, False, True),
    ('{"s1": "noon", "s3": "s3.2", "s5": "x"}', False, False, True),
    ('{"s1": "noon", "s3": "s3.2"', False, False, True),
]


@pytest.mark.parametrize(("text", "correct", "enumerated", "malformed"), OUTPUTS)
def test_a_call_is_right_with_exactly_the_right_slots_in_any_surface_form(text, correct, enumerated, malformed):
    line = judge(read_record(RECORD, "", 1), text)
    assert (line["correct"], line["enumerated"], bool(line["fault"])) == (correct, {"s3": enumerated}, malformed)


def test_scores_are_means_over_the_samples_they_apply_to():
    lines = [judge(read_record(RECORD | {"seen": n < 3}, "", n), text) for n, (text, *_) in enumerate(OUTPUTS)]
    scores = summarise(lines)
    assert (scores["joint_goal_accuracy"], scores["enumerated_slot_accuracy"], scores["parse_failures"]) == (
        0.25,
        0.5,
        3,
    )
    assert (scores["joint_goal_accuracy_seen"], scores["joint_goal_accuracy_unseen"]) == (2 / 3, 0)
    assert summarise(lines[:1])["joint_goal_accuracy_unseen"] is None
    assert (lines[0]["rouge_l"], lines[3]["rouge_l"]) == (1, pytest.approx(0.75))  # three words of five, all right


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction": "0:time 1:seats"}, "neither JSON"),
        ({"instruction": '{"slots": []}'}, "neither JSON"),
        ({"input": None}, '"input" is missing'),
        ({"output": '{"s2": "x"}'}, "'s2' is not the id of an argument"),
        ({"format": 3}, "Upgrade"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(change, message):
    with pytest.raises(SnugpackError, match=message):
        read_record(RECORD | change, "", 1)

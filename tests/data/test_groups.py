"""``data.eval_share`` keeps related rows on one side without being told a column."""

from collections import defaultdict

import numpy as np
import pytest

from snugpack import SnugpackError
from snugpack.data.held_out import hold_out
from tests.data.readings import assistant, reading, user


def dialogue(number, turns=4):
    rng = np.random.default_rng(number)
    return [" ".join(rng.choice(["one", "two", "hello", "what", "is", "and"], 9)) for _ in range(2 * turns)]


def as_chats(number):
    said = [(user, assistant)[n % 2](text) for n, text in enumerate(dialogue(number))]
    return [{"messages": [{"role": "system", "content": "Be brief. " * 9}, *said[:end]]} for end in (2, 4, 6, 8)]


def as_states(number):
    return [{"prompt": "\n".join(dialogue(number)[:end]) + "\nState:", "answer": " s1"} for end in (2, 4, 6, 8)]


def as_rollouts(number):
    return [{"prompt": f"question {number}", "answer": text} for text in dialogue(number)[:4]]


def by_id(number):
    return [{"Conversation_ID": f"c{number}", "prompt": text, "answer": "a"} for text in dialogue(number)[:4]]


def by_context(number):
    return [{"context": dialogue(number)[7], "question": text, "answer": "a"} for text in dialogue(number)[:4]]


def groups_of(folder, rows, **settings):
    own = reading(folder, rows, eval_share=0.2, **settings)
    members = defaultdict(list)
    for row, group in enumerate(own.store().groups(own.data.split_by).tolist()):
        members[group].append(row)
    return sorted(members.values())


@pytest.mark.parametrize("chat", [None, False])
@pytest.mark.parametrize("make", [as_chats, as_states, as_rollouts, by_id, by_context])
def test_the_groups_are_the_dialogues_in_any_order_of_rows(make, chat, tmp_path):
    rows, order = [row for number in range(12) for row in make(number)], np.random.default_rng(0).permutation(48)
    shuffled = [rows[number] for number in order]
    expected = sorted(np.flatnonzero(order // 4 == number).tolist() for number in range(12))
    assert groups_of(tmp_path, shuffled, chat=chat) == expected
    assert len(groups_of(tmp_path, shuffled, chat=chat, split_by="row")) == 48


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": "Write a poem.", "answer": f"poem {n}"},
        lambda n: {"prompt": "Be brief. " * 9 + f"question {n}", "answer": "a", "session_id": "all"},
    ],
)
def test_what_most_rows_share_and_what_they_share_by_chance_group_nothing(row, tmp_path):
    assert len(groups_of(tmp_path, list(map(row, range(30))))) == 30


def test_one_dialogue_cannot_be_split_and_the_way_out_is_named(tmp_path):
    own = reading(tmp_path, as_chats(0), eval_share=0.3)
    with pytest.raises(SnugpackError, match=r"data\.split_by=row"):
        hold_out(own.store(), own.data, 0)

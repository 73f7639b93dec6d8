import re

import pytest

from tests.data.readings import assistant, reading, user
from tests.words import CHATML, small_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "description": "TOOL", "parameters": {"type": "object"}}}]
# It drops the text of earlier turns, as templates do with old reasoning, and insists that roles alternate.
REWRITING = CHATML.replace(
    "{{ m.content }}",
    "{{ raise_exception('roles') if not loop.first and loop.previtem.role == m.role }}"
    "{{ m.content if loop.last else m.content | replace('thinks', '') }}",
)


def episode(calls, long_result=None, long_call=None, asks=()):
    messages = [{"role": "system", "content": "SYSTEM"}, user("TASK")]
    for n in range(calls):
        call = {"name": "look", "arguments": {"at": f"call{n}." + "x" * 900 * (n == long_call)}}
        messages.append(assistant("thinks", tool_calls=[{"type": "function", "function": call}]))
        messages.append({"role": "tool", "content": f"result{n}." + "y" * (900 if n == long_result else 7 * (n % 4))})
        messages += [assistant(f"report{n}."), user(f"ask{n}.")] * (n in asks)
    return {"messages": [*messages, assistant("done.")], "tools": TOOLS}


def turns(store):
    """Each learnt turn's context and text."""
    decode = small_tokenizer().decode
    for path in (path for index in range(len(store)) for path in store.paths(index)):
        starts = [at + 1 for at in path.at if at - 1 not in path.at]
        for start, end in zip(starts, [at + 2 for at in path.at if at + 1 not in path.at], strict=True):
            yield decode(path.tokens[:start]), decode(path.tokens[start:end])


def marks(text):
    return re.findall(r"(?:call|result|report|ask)\d+|done", text)


@pytest.mark.parametrize("template", [CHATML, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize(("limit", "asks"), [(620, ()), (1000, ()), (720, (2, 3, 9))])
def test_every_turn_is_learnt_once_after_the_task_and_the_result_that_it_answers(tmp_path, template, limit, asks):
    rows = [episode(12, asks=asks)]
    whole = list(turns(reading(tmp_path, rows, template=template).store()))
    store = reading(tmp_path, rows, template=template, max_length=limit, too_long="split").store()
    assert len(store) > 1 and store.lengths.max() <= limit
    pieces, opening = list(turns(store)), whole[0][0]
    assert [answer for _, answer in pieces] == [answer for _, answer in whole]
    assert all(word in opening for word in ("SYSTEM", "TOOL", "TASK"))
    for (context, _), (full, _) in zip(pieces, whole, strict=True):
        seen, before = marks(context), marks(full)
        assert context.startswith(opening) and context.endswith("<|start|>assistant\n") and seen[-2:] == before[-2:]
        assert [n[4:] for n in seen if n.startswith("call")] == [n[6:] for n in seen if n.startswith("result")]
        assert [n for n in before if n.startswith("ask")][-1:] == [n for n in seen if n.startswith("ask")][-1:]


@pytest.mark.parametrize(("long", "missing"), [("long_result", ["call3"]), ("long_call", ["call2", "call3"])])
def test_a_call_or_result_that_is_too_long_costs_only_the_turns_that_need_it(tmp_path, caplog, long, missing):
    store = reading(tmp_path, [episode(1), episode(6, **{long: 2})], max_length=620, too_long="split").store()
    learnt = [mark for _, answer in turns(store) for mark in marks(answer)][2:]
    assert learnt == [*(f"call{n}" for n in range(6) if f"call{n}" not in missing), "done"]
    assert re.search(r"a turn that is left out.* \(1\): row 2", caplog.text)
    account = store.facts.too_long
    assert account.tokens_in + account.tokens_repeated == store.totals()["tokens"] + account.tokens_removed
    assert 900 < account.tokens_removed < 1200

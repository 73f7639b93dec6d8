"""Tools under their real names, several on offer at once."""

import json
import re

import numpy as np
import pytest
import torch

from snugpack import SnugpackError
from snugpack.gist import GistModel, Gists
from snugpack.gist.data.sources import read_cases
from snugpack.gist.data.tools import read_tool
from snugpack.gist.embeddings import add_rows
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.decoding import Decoder, DecodingBatch
from snugpack.gist.inference.evaluation import requests_of
from snugpack.gist.inference.prefill import Request
from snugpack.gist.scheme import KEY, TOKENS, add_scheme, read_scheme
from snugpack.gist.training import ChoosingLoss, Limit, TokenizedCases
from snugpack.plan.planner import Step
from snugpack.runner import Runner, TokenPlanner
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist
from snugpack.settings.packing import Packing
from tests.gist.kit import MODES, make_model, make_tokenizer

PATH = {"type": "string", "description": "A path"}
LEVELS = [{"const": 1, "title": "Low"}, {"const": 2, "title": "High", "description": "Wakes people"}]
TOOLS = [
    {"name": "move", "description": "Move a file", "inputSchema": {"properties": {"source": PATH, "target": PATH}}},
    {"name": "alert", "description": "Tell someone", "parameters": {"properties": {"level": {"oneOf": LEVELS}}}},
    {"name": "now", "description": "The time"},
]
MOVE, ALERT = ("move", {"target": "b", "source": "a"}), ("alert", {"level": 2})
TALKS = {"mv": [MOVE], "shout": [ALERT], "both": [ALERT, MOVE], "hello": []}
REWRITES = {
    "move": ("Move a file\n", '"move": { "source": " A path", "target": " A path" }'),
    "alert": ("Tell someone\n", '"alert": { "level": " level" }'),
}


def conversation(said, calls):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    reply = {"role": "assistant", "content": "Well."} | ({"tool_calls": made} if made else {})
    return {"messages": [{"role": "user", "content": said}, reply], "tools": TOOLS}


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    path = tmp_path_factory.mktemp("talks") / "talks.json"
    path.write_text(json.dumps([conversation(*talk) for talk in TALKS.items()]))
    return path


def named_formatter(mode="hd", style="bytes"):
    tokenizer = make_tokenizer(style)
    return Formatter(tokenizer, add_scheme(tokenizer, Gist(mode=mode, keep_names=True)))


def test_names_titles_and_gists_are_kept_and_no_description_is():
    formatter = named_formatter()
    move, alert = formatter.prefixes([read_tool(tool, "", keep_names=True).documentation for tool in TOOLS[:2]])

    def seen(prefix, slot):
        hidden = set(prefix.hidden(slot).tolist())
        text = formatter.tokenizer.decode([token for n, token in enumerate(prefix.tokens) if n not in hidden])
        return re.sub(r"\|?(_gist\|)?", "", text).replace(" ", "")

    assert seen(move, None) == "<s><slot>movesourcetarget"
    assert seen(move, "target") == "<s><slot>movesource<slot>target"
    assert seen(alert, None) == "<s><slot>alertlevel"
    assert seen(alert, "level") == "<s><slot>alert<slot>1Low2High<value>level"


def test_a_model_reads_the_layout_that_it_was_trained_on():
    tokenizer = named_formatter().tokenizer
    formatter = Formatter(tokenizer, read_scheme(tokenizer, "the model"))
    (prefix,) = formatter.prefixes([read_tool(TOOLS[1], "", keep_names=True).documentation])
    text = tokenizer.decode(prefix.tokens[1:]).replace(TOKENS[0], "S").replace(TOKENS[1], "V")
    assert text == 'Tell someoneS: "alert", levelS { "1" Low, "2" High: Wakes peopleV }: "level"'
    assert tokenizer.init_kwargs[KEY]["version"] == 6


def test_gists_start_as_a_full_stop_and_are_never_written():
    formatter = named_formatter()
    scheme, stop = formatter.scheme, formatter.tokenizer.convert_tokens_to_ids(".")
    model = make_model(scheme.slot_gist)
    add_rows(model, scheme, formatter.tokenizer)
    rows = model.get_input_embeddings().weight
    assert torch.equal(rows[[scheme.slot_gist, scheme.value_gist]], rows[[stop, stop]])

    liked = torch.zeros(len(rows)).index_put((torch.tensor([*scheme.tokens, stop]),), torch.tensor([9e3] * 3 + [8e3]))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + liked)
    decoder = Decoder(model, formatter, 512)
    (kept,) = decoder.compress(formatter.prefixes([read_tool(TOOLS[2], "", keep_names=True).documentation]))
    assert decoder.write([Request(kept, formatter.dialogues(["x"])[0])], 2) == [[stop, stop]]


def test_the_control_reads_no_description():
    formatter = named_formatter("blind")
    (prefix,) = formatter.prefixes([read_tool(TOOLS[1], "", keep_names=True).documentation])
    text = formatter.tokenizer.decode(prefix.tokens)
    assert "High" in text and "Tell" not in text and "Wakes" not in text


def stock_loss(model, formatter, case, given, written):
    """Each tool runs alone through the stock model, and the rest goes on from their caches, a token at a time."""
    prefixes = formatter.prefixes([tool.documentation for tool in case.tools])
    caches = [model(torch.from_numpy(prefix.tokens)[None], use_cache=True).past_key_values for prefix in prefixes]
    entries = [
        (tool.signature.name if place else None, owner, cache, place)
        for n, (tool, prefix, cache) in enumerate(zip(case.tools, prefixes, caches, strict=True))
        for place, owner in zip(prefix.kept, prefix.owners, strict=True)
        if place or not n
    ]
    past = type(caches[0])()
    for n in range(len(caches[0].layers)):
        keys, values = (
            torch.stack([getattr(cache.layers[n], kind)[:, :, place] for _, _, cache, place in entries], dim=2)
            for kind in ("keys", "values")
        )
        past.update(keys, values, n)
    dialogue, answer = given.tolist(), formatter.answers([written])[0].tolist()
    tokens = dialogue + answer
    sees = torch.ones(len(tokens), len(entries) + len(tokens), dtype=torch.bool).tril(len(entries))
    for query in range(len(tokens)):
        line = formatter.tokenizer.decode(tokens[len(dialogue) : query + 1]).rpartition("\n")[2]
        tool, slot = re.match(r' ?"(\w+)":', line), re.search(r'[{,] "(\w+)":( ("[^"]*)?)?\Z', line)
        for column, (own, owner, _, _) in enumerate(entries):
            sees[query, column] = (not tool or own in (None, tool[1])) and owner in (None, slot and slot[1])
    mask = torch.zeros(sees.shape).masked_fill(~sees, torch.finfo(torch.float32).min)[None, None]
    positions = max(len(prefix.tokens) for prefix in prefixes) + torch.arange(len(tokens))
    logits = model(torch.tensor([tokens]), mask, positions[None], past).logits[0, len(dialogue) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")


@pytest.mark.parametrize(("mode", "style"), [*((mode, "bytes") for mode in MODES), ("hd", "sentencepiece")])
def test_training_and_decoding_equal_the_stock_model_on_tools_read_alone(talks, mode, style):
    formatter = named_formatter(mode, style)
    model = make_model(len(formatter.tokenizer))
    cases = read_cases(str(talks), Data(), split="train", seed=0, gist=Gist(keep_names=True))
    assert [case.answer for case in cases[1::2]] == ['"alert": { "level": "2" }', "none"]
    losses = [stock_loss(model, formatter, one, formatter.dialogues([one.dialogue])[0], one.answer) for one in cases]
    rewriting = []
    for case in cases if mode == "hd" else ():
        cue, text = REWRITES[case.tool.signature.name]
        given = np.append(formatter.scheme.separator, formatter.encode([cue])[0])
        rewriting.append(stock_loss(model, formatter, case, given, text))
    expected = torch.autograd.grad(torch.cat(losses + rewriting).mean(), list(model.parameters()))

    rows = TokenizedCases(cases, formatter, Limit(512, "the limit"), rewrite=bool(rewriting))
    planner = TokenPlanner(ChoosingLoss(formatter, reconstruct=1), Packing())
    planner.fit(model)
    passes = planner.plan(Step(samples=list(rows), budget=1024)).passes
    Runner(model, planner).run(passes, "step")
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert (parameter.grad - gradient).norm() <= 1e-4 * gradient.norm()

    decoder = Decoder(model, formatter, 512)
    (requests,) = requests_of(decoder, [list(rows)])
    means = sorted(loss.mean().item() for loss in losses)
    assert sorted(DecodingBatch(decoder, requests).losses) == pytest.approx(means, rel=1e-4)
    batch, fed = DecodingBatch(decoder, requests[2:3]), []
    for token in rows[2].answer.tolist():
        fed.append(-batch.logits[0].log_softmax(-1)[token].item())
        batch.feed([token])
    assert fed == pytest.approx(losses[2].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def chooser(train, talks):
    words = ["gist.keep_names=true", "gist.reconstruct=0.02", "training.max_steps=90", "training.logging_steps=90"]
    return train(f"data.train={talks}", *words)


def test_a_model_chooses_one_tool_several_or_none_in_whatever_order_they_were_compressed(chooser, tmp_path):
    model = GistModel.load(chooser)
    extra = {"name": "other", "description": "Not on offer"}
    model.compress([extra, *reversed(TOOLS)]).save(tmp_path / "gists")
    stored = Gists.load(tmp_path / "gists").offer(["now", "move", "alert"])
    answers = model.call_batch(model.compress(TOOLS), list(TALKS))
    assert [[(call.name, call.arguments) for call in answer.calls] for answer in answers] == list(TALKS.values())
    assert (answers[0].name, answers[3].name, answers[3].fault) == ("move", None, None)
    assert model.call_batch(stored, list(TALKS)) == answers
    assert [call.name for call in model.call(stored, "hello", function="alert").calls] == ["alert"]
    assert not any(call.forced for answer in answers for call in answer.calls)
    with pytest.raises(SnugpackError, match=r"Gists\.load"):
        model.call(tmp_path / "gists", "hello")
    assert b"Wakes" not in (tmp_path / "gists").read_bytes()


def test_the_commands_choose_and_score_by_category(cli, chooser, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps({"result": {"tools": TOOLS}}))
    cli("gist", "compress", f"model.name={chooser}", f"tools={tmp_path}/tools.json")
    words = ["gist", "call", f"model.name={chooser}", f"gist.file={tmp_path}/tools.safetensors"]
    assert [call["name"] for call in cli(*words, "prompt=both")["calls"]] == ["alert", "move"]
    assert cli(*words, "prompt=hello")["calls"] == []
    assert "wanted a tool that is not on offer" in cli.refusal(*words, "prompt=mv", "offer=[now]")
    assert "before a call began" in cli.refusal(*words, "prompt=mv", "generate.max_new_tokens=1")
    assert "keep_names=true" in cli.refusal(*words, "prompt=mv", "gist.keep_names=false")

    move = {"move": {"source": ["A."], "target": ["c", "b"], "force": [True, ""]}}
    questions = [
        ("mv", "one", [move]),
        ("shout", "one", [{"alert": {"level": [1]}}]),
        ("both", "several", [move, {"alert": {"level": [2]}}]),
        ("hello", "none", []),
    ]
    rows = [
        {"messages": [{"role": "user", "content": said}], "tools": TOOLS, "category": category, "accepted": accepted}
        for said, category, accepted in questions
    ]
    (file := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    scores = cli("gist", "eval", f"model.name={chooser}", f"data.eval={file}")
    assert {one["category"]: one["accuracy"] for one in scores["categories"]} == {"one": 0.5, "several": 1, "none": 1}
    assert (scores["right_tools"], scores["joint_goal_interval"]) == (1, [0.301, 0.954])
    training = ["train", "task=gist", f"model.name={chooser}", f"training.output_dir={tmp_path}/run"]
    assert "for scoring only" in cli.refusal(*training, f"data.train={file}")


def test_all_tools_that_cannot_be_served_are_named_at_once_or_skipped(chooser):
    model = GistModel.load(chooser)
    bad = [{"name": "a", "parameters": {"type": "array"}}, {"name": "b", "description": "z " * 2000}, 7]
    with pytest.raises(SnugpackError, match=r"(?s)3 tools cannot.*tool a .*tool 4 .*of b has.*bad_tools=skip"):
        model.compress([TOOLS[0], *bad])
    assert list(model.compress([TOOLS[0], *bad], bad_tools="skip").functions) == ["move"]


def cases_of(tmp_path, *rows, keep_names=True):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_cases(str(file), Data(), split="train", seed=0, gist=Gist(keep_names=keep_names))


@pytest.mark.parametrize("keep_names", [True, False])
def test_a_turn_of_weight_0_is_context_only(tmp_path, keep_names):
    ask, wrong = conversation("mv", [ALERT])["messages"]
    row = conversation("no", [MOVE])
    row["messages"][:0] = ask, wrong | {"weight": 0}
    (case,) = cases_of(tmp_path, row, keep_names=keep_names)
    assert [call.name for call in case.calls] == ["move"] and "CALL: alert" in case.dialogue


def test_calls_in_the_text_of_a_turn_are_read_or_refused_and_never_learnt_as_none(tmp_path):
    row = conversation("both", [])
    tagged = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': given})}\n</tool_call>" for n, given in (ALERT, MOVE)]
    row["messages"][1]["content"] = "\n".join(["Well.", *tagged])
    ours, clean = cases_of(tmp_path, row, conversation("both", [ALERT, MOVE]))
    assert (ours.answer, ours.calls) == (clean.answer, clean.calls)
    for text in '<functioncall> {"name": "now"}', '<tool_call>{"name": "now"}', "<tool_call>now()</tool_call>":
        row["messages"][1]["content"] = text
        with pytest.raises(SnugpackError, match=r"rows\.jsonl.*call"):
            cases_of(tmp_path, row)


def test_rows_that_can_never_be_answered_rightly_are_reported(tmp_path, caplog):
    bounded = {"name": "f", "parameters": {"properties": {"n": {"type": "integer", "maximum": 9}}}}
    question = {"messages": [{"role": "user", "content": "mv"}], "tools": TOOLS}
    rows = conversation("x", [("f", {"n": 99})]) | {"tools": [bounded]}, question
    assert len(cases_of(tmp_path, *rows, question | {"accepted": [{"move": {"from": ["a"]}}]})) == 2
    assert all(words in caplog.text for words in ('"maximum"', "without a turn of", "no argument 'from'"))
    with pytest.raises(SnugpackError, match=r'row 2: the question has no "accepted"'):
        cases_of(tmp_path, rows[0], question | {"category": "one"})


@pytest.mark.parametrize("fields", [{"type": "bash_20250124"}, {"type": "custom"}, {"inputschema": {"properties": {}}}])
def test_a_tool_whose_schema_is_elsewhere_is_not_taken_for_one_without_arguments(fields):
    with pytest.raises(SnugpackError, match="cannot be expressed"):
        read_tool({"name": "f"} | fields, "")
    assert read_tool(TOOLS[0] | fields, "").signature.arguments

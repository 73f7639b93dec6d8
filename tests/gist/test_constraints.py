"""Whatever the logits, a call that has arguments is whole, fits its schema, and is what the model wrote."""

import json

import jsonschema
import pytest
import torch

from snugpack.gist.data.documentation import write_calls
from snugpack.gist.data.tools import read_tool
from snugpack.gist.inference.calls import checked, overruled_in, read_answer, safe
from snugpack.gist.inference.grammar import Grammars
from tests.gist.kit import make_formatter

TREE = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/Tree"}}, "required": ["n"]}
SCHEMA = {
    "type": "object",
    "$defs": {"Tree": TREE | {"additionalProperties": False}},
    "properties": {
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-C]{2}-\\d$"},
        "lookahead": {"type": "string", "pattern": "^(?!a)", "maxLength": 2},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "maxItems": 3},
        "tree": {"$ref": "#/$defs/Tree"},
        "price": {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "null"}]},
        "level": {"enum": [1, "1", 'é"', None]},
        "on": {"type": "boolean"},
        "naïve key": True,
    },
    "required": ["seats"],
}
CALL = {"on": True, "tree": {"n": 1, "next": {"n": 2}}, "seats": 9, "level": 'é"', "naïve key": ["é\n", {"a": 1.5}]}


def tool_of(schema, keep_names=True):
    return read_tool({"name": "f", "inputSchema": schema}, "", keep_names=keep_names)


def answer_of(text, tool, named=True):
    return checked(read_answer(text, [tool.signature], named=named, constrained=True), [tool.signature])


@pytest.fixture(scope="module", params=[("bytes", True), ("sentencepiece", True), ("bytes", False)])
def kit(request):
    style, named = request.param
    formatter = make_formatter("hd", style)
    return formatter, Grammars(formatter.tokenizer, named=named), tool_of(SCHEMA, named), named


def test_random_logits_give_valid_calls_wherever_they_are_cut(kit):
    formatter, grammars, tool, named = kit
    torch.manual_seed(0)
    lean = torch.tensor([3.0 * (formatter.spelling[t] in set('",[]}')) for t in range(len(formatter.tokenizer))])
    calls = [tool.answer({name: 1}) for name in SCHEMA["properties"] if name != "on"]
    if named:
        keys = [f"{json.dumps(slot)}:" for slot, one in tool.signature.arguments.items() if one.name != "on"]
    else:
        keys = [call[2:].partition(" ")[0] for call in calls]
    openings = ["".join(call.partition(key)[:2]) for call, key in zip(calls, keys, strict=True)] * 10
    constraints, met = grammars.constraints([tool.signature], len(openings), choose=False), set()
    for opening, constraint in zip(formatter.encode(openings), constraints, strict=True):
        tokens = [constraint.next_token(lean, token) for token in opening.tolist()]
        while True:
            logits = torch.randn(len(lean)) + lean
            token = constraint.next_token(logits, int(logits.argmax()))
            if token == formatter.end or len(tokens) == len(opening) + 50:
                break
            tokens.append(token)
        for end in range(len(tokens), len(opening), -11):
            call = answer_of(formatter.spelling.text(tokens[:end]), tool, named)
            assert call.fault is None and call.cut == (end < len(tokens) or token != formatter.end)
            jsonschema.validate(call.arguments, SCHEMA | {"required": [], "additionalProperties": False})
            assert call.missing == ([] if "seats" in call.arguments else ["seats"])
            assert (
                bool(safe(call).fault) == (safe(call).arguments is None) == any([call.cut, call.missing, call.left_out])
            )
            met |= call.arguments.keys()
    assert met >= {"level"}


def test_every_token_of_a_right_answer_is_allowed_and_a_repeated_argument_is_not(kit):
    formatter, grammars, tool, named = kit

    def allowed(text):
        (constraint,) = grammars.constraints([tool.signature], 1, choose=named)
        nothing = torch.zeros(len(formatter.tokenizer))
        return all(constraint.next_token(nothing, token) == token for token in formatter.answers([text])[0].tolist())

    answer = tool.answer(CALL)
    assert allowed(answer) and answer_of(answer, tool, named).arguments == CALL
    assert allowed(write_calls([answer, tool.answer({})])) == allowed("none") == named
    seats = tool.answer({"seats": 2})
    assert allowed(quoted := seats.replace(": 2", ': "2"')) and answer_of(quoted, tool, named).arguments == {"seats": 2}
    pair = seats[seats.index("{") + 1 : seats.index(": 2") + 3]
    assert not allowed(seats.replace(pair, f"{pair},{pair}"))
    assert answer_of(seats.replace(": 2", ": 12"), tool, named).left_out == ["seats"]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, ["none", " none", "", " ", "a b"]),
        ({"enum": ["none", " none", " ", "a"]}, ["none", " none", " ", "a"]),
        ({"type": "string", "minLength": 2, "maxLength": 2}, ["ab", " a"]),
        ({"type": "string", "pattern": "^a|^b"}, ["a", "b c"]),
        ({"type": "string", "format": "date"}, ["2019-03-01"]),
        ({"type": "object"}, [{"x": " none"}, {"x": "none"}]),
        ({"type": "array", "items": {"properties": {"y": {"enum": ["a"]}}}}, [[{"y": "a"}, " a", ["b"]]]),
    ],
)
def test_neither_the_space_before_a_text_nor_the_word_for_unsaid_changes_a_value(style, schema, values):
    formatter, tool = make_formatter("hd", style), tool_of({"properties": {"x": schema}, "required": ["x"]})
    grammars, nothing = Grammars(formatter.tokenizer, named=True), torch.zeros(len(formatter.tokenizer))
    for given in {}, *({"x": value} for value in values):
        (constraint,), text = grammars.constraints([tool.signature], 1, choose=True), tool.answer(given)
        assert all(constraint.next_token(nothing, token) == token for token in formatter.answers([text])[0].tolist())
        for constrained in True, False:
            call = checked(read_answer(text, [tool.signature], named=True, constrained=constrained), [tool.signature])
            assert (call.arguments, call.missing, call.left_out) == (given, [] if given else ["x"], [])


def test_a_call_with_names_goes_through_every_argument():
    tool = tool_of({"properties": {"a": {"type": "string"}, "b": {"enum": ["x"]}, "c": {}, "d": {"type": "integer"}}})
    assert tool.answer({"d": 1, "b": "x", "a": "York"}) == '"f": { "a": " York", "b": "x", "c": "none", "d": 1 }'


@pytest.mark.parametrize(
    ("text", "arguments", "left_out"),
    [
        ('"f": { "on": "True", "seats": 1', {"on": True}, ["seats"]),
        ('"f": { "seats": 1, "code": "AB', {"seats": 1}, ["code"]),
        ('"f": { "seats": 1, "tags": ["a", "a"], "co', {"seats": 1}, ["tags"]),
        ('"f": { "seats": 1, "price": 1e999 }\n"f', {"seats": 1}, ["price"]),
        pytest.param('"f": { "seats": 1, "tags": ' + "[" * 700 + "]" * 700 + ", ", {"seats": 1}, ["tags"], id="deep"),
    ],
)
def test_a_cut_call_keeps_its_whole_arguments_and_names_the_others(text, arguments, left_out):
    call = answer_of(text, tool_of(SCHEMA))
    assert (call.arguments, call.left_out, call.cut) == (arguments, left_out, True)


def test_alternatives_at_the_top_are_gathered_and_a_call_that_fits_none_is_a_fault():
    by = [{"properties": {name: {"type": "string"}, "all": {"type": "integer"}}, "required": [name]} for name in "ab"]
    tool = tool_of({"type": "object", "oneOf": by, "allOf": [{"properties": {"c": {}}, "required": ["c"]}]})
    assert {a.name: a.required for a in tool.signature.arguments.values()} == {
        "c": True,
        "a": False,
        "all": False,
        "b": False,
    }
    assert answer_of('"f": { "c": 1, "b": "x" }', tool).arguments == {"c": 1, "b": "x"}
    assert '"oneOf"' in answer_of('"f": { "c": 1 }', tool).fault


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False}, [1], [1, 2]),
        ({"type": "NUMBER", "minimum": 0, "exclusiveMinimum": True, "required": True}, 0.5, 0),
        ({"type": "array", "items": {"$ref": "#"}}, [{"x": []}], [{"x": 1}]),
        ({"anyOf": [{"type": "integer"}, {"type": "array", "items": {"$ref": "#/properties/x/anyOf/0"}}]}, [1], ["a"]),
    ],
)
def test_schemas_as_servers_publish_them_are_kept(schema, good, bad):
    tool = tool_of({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"x": schema}})
    calls = [answer_of(f'"f": {{ "x": {json.dumps(value)} }}', tool) for value in (good, bad)]
    assert [call.arguments for call in calls] == [{"x": good}, {}]


PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a"]}
BACKWARDS = {"b": 2, "a": 1}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (PAIR, BACKWARDS),
        (PAIR, {"a": 1, "further": None}),
        ({"type": "number", "minimum": 0, "maximum": 10}, 2e-5),
        ({"type": "array", "items": {"type": "number", "minimum": 0}}, [1e-7, 1e22]),
        ({"type": "string", "nullable": True}, None),
        ({"type": "string", "enum": ["a"], "nullable": True}, None),
        ({"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]}, None),
        ({}, None),
        ({"type": "string", "pattern": "^.\\W"}, "é\x7f\u2028\\"),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "items": PAIR}, [0, BACKWARDS]),
        ({"anyOf": [PAIR | {"properties": {"b": {"type": "string"}, "a": {}}}, PAIR, {"type": "null"}]}, BACKWARDS),
        ({"type": "object", "additionalProperties": {"allOf": [PAIR]}}, {"z": BACKWARDS, "y": BACKWARDS}),
        ({"$ref": "#/$defs/Tree"}, {"next": {"next": {"n": 3}, "n": 2}, "n": 1}),
    ],
)
def test_every_value_that_fits_its_schema_can_be_written(kit, schema, value):
    formatter, grammars, _, named = kit
    tool = tool_of({"$defs": SCHEMA["$defs"], "properties": {"x": schema}}, named)
    text, nothing = tool.answer({"x": value}), torch.zeros(len(formatter.tokenizer))
    (constraint,) = grammars.constraints([tool.signature], 1, choose=False)
    assert all(constraint.next_token(nothing, token) == token for token in formatter.answers([text])[0].tolist())
    assert answer_of(text, tool, named).arguments == {"x": value}


@pytest.mark.parametrize("pattern", ["^(?!a).+$", "^(?!a)(?<rest>.+)$", r"^(?!a)\p{L}+$"])
def test_patterns_in_javascripts_words_are_checked(pattern):
    tool = tool_of({"properties": {"x": {"type": "string", "pattern": pattern}}})
    assert [answer_of(tool.answer({"x": text}), tool).left_out for text in ("a", "é")] == [["x"], []]


def test_rules_that_no_call_can_be_held_to_are_reported(caplog):
    tool = tool_of({"properties": {"x": {"pattern": "(", "maxLength": 1}}, "required": ["x", "mode"]})
    assert "pattern '('" in caplog.text
    assert answer_of(tool.answer({"x": "a", "mode": 1}), tool).arguments == {"x": "a", "mode": 1}
    assert [answer_of(tool.answer({"x": text}), tool).missing for text in ("a", "ab")] == [["mode"], ["x", "mode"]]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("schema", "wanted", "written", "forced", "left_out"),
    [
        ({"type": "integer", "maximum": 10}, "50,", "50,", [], ["x"]),
        ({"type": "integer"}, "12.5,", "12.5,", [], ["x"]),
        ({"type": "integer"}, "1_000,", "1000,", ["x"], []),
        ({"type": "string", "maxLength": 2}, '" 123",', '" 123",', [], ["x"]),
        ({"enum": ["12"]}, '"13",', '"12",', ["x"], []),
        ({"enum": ["12"]}, '"?",', '"none",', [], ["x"]),
        ({"type": "integer"}, "5 }", "5,", [], []),
        ({"type": "integer"}, '5, "y": " 2",', '5, "y": " 2" }', [], []),
        ({"type": "integer"}, "5,", "5,", [], []),
    ],
)
def test_a_value_that_was_changed_or_lost_is_a_fault(style, schema, wanted, written, forced, left_out):
    formatter, tool = make_formatter("hd", style), tool_of({"properties": {"x": schema, "y": {}}})
    before = '"f": { "x": "none", "y": 1 }\n"f": { "x": '
    written += ' "y": 2 }' * written.endswith(",")
    own, answer = (one.tolist() for one in formatter.encode([before + wanted, before + written]))
    (constraint,) = Grammars(formatter.tokenizer, named=True).constraints([tool.signature], 1, choose=True)
    for place, token in enumerate(answer):  # the model writes its own for as long as it may, and then gives in
        likeliest = own[place] if own[:place] == answer[:place] and place < len(own) else token
        assert constraint.next_token((torch.arange(len(formatter.tokenizer)) == token).float(), likeliest) == token
    places, text = overruled_in(answer, constraint.overruled, formatter), formatter.spelling.text(answer)
    found = read_answer(text, [tool.signature], named=True, constrained=True, overruled=places)
    calls = checked(found, [tool.signature]).calls
    assert [(call.forced, call.left_out) for call in calls] == [([], []), (forced, left_out)]
    whole = safe(checked(found, [tool.signature]))
    assert (whole.arguments is None) == bool(whole.fault) == bool(forced or left_out)
    assert not whole.fault or (" x" in whole.fault and whole.calls[1].partial == {"y": 2})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "array", "items": {"multipleOf": 0.1}}, [0.3, 7, "a"], [0.35]),
    ],
)
def test_dates_are_checked_by_the_calendar_and_multiples_in_decimal(schema, good, bad):
    tool = tool_of({"properties": {"x": schema}})
    assert [answer_of(tool.answer({"x": value}), tool).arguments for value in (good, bad)] == [{"x": good}, {}]


def test_an_answer_that_ends_before_its_call_begins_is_cut():
    call = answer_of('"f', tool_of(SCHEMA))
    assert call.cut and "ran out" in call.fault


@pytest.mark.parametrize(
    ("said", "written", "meant"),
    [
        (r"Open C:\temp\new now", r" C:\temp\new", r"C:\temp\new"),
        (r"Open C:\temp\new now", r" C:\\temp\\new", r"C:\temp\new"),
        (r"Open C:\users\My Files\x", r" see \"C:\users\My Files\x\"", r'see "C:\users\My Files\x"'),
        (r"Open \\host\books", r" \\host\books", r"\\host\books"),
        (r"Open notes.txt in C:\Temp", r" c:\temp\notes.txt", r"c:\temp\notes.txt"),
        (r"Open \\nas", r" \\nas", r"\\nas"),
        ("Hello\nSplit on \\n", r" \n", r"\n"),
        (r"Two lines, not C:\x", r" one\ntwo", "one\ntwo"),
        ("Nothing of the kind", r" C:\Users", None),
    ],
)
def test_a_backslash_that_was_copied_stays_one(kit, said, written, meant):
    formatter, grammars, _, named = kit
    tool = tool_of({"properties": {"x": {"type": "string"}}}, named)
    text = tool.answer({"x": "@"}).replace(" @" if named else "@", written if named else written[1:])
    (constraint,), nothing = (
        grammars.constraints([tool.signature], 1, choose=False),
        torch.zeros(len(formatter.tokenizer)),
    )
    assert all(constraint.next_token(nothing, token) == token for token in formatter.answers([text])[0].tolist())
    for constrained in True, False:
        read = read_answer(text, [tool.signature], named=named, constrained=constrained, said=said)
        call = safe(checked(read, [tool.signature]))
        assert (call.arguments, call.text) == (meant and {"x": meant}, text)


@pytest.mark.parametrize(
    ("no_preference", "note", "size"), [(True, {}, {}), (False, {"note": "dontcare"}, None), (None, None, {})]
)
def test_dontcare_means_no_value_only_to_a_model_that_has_learnt_that(no_preference, note, size):
    tool = tool_of({"properties": {"note": {"type": "string"}, "size": {"type": "integer"}}})
    for name, expected in ("note", note), ("size", size):
        read = read_answer(tool.answer({name: "dontcare"}), [tool.signature], named=True, constrained=True)
        assert safe(checked(read, [tool.signature], no_preference=no_preference)).arguments == expected


def test_a_tool_that_the_model_did_not_choose_is_not_called():
    tools = [read_tool({"name": name}, "", keep_names=True).signature for name in ("pay", "print")]
    for overruled, arguments in ({}, {}), ({2: "l"}, None):
        read = read_answer('"pay": { }', tools, named=True, constrained=True, overruled=overruled)
        assert safe(checked(read, tools)).arguments == arguments


@pytest.mark.parametrize("chooses", [False, True])
def test_wanting_another_tool_than_the_only_one_is_a_fault_unless_the_caller_named_it(chooses):
    only = [tool_of({"properties": {}}).signature]
    read = read_answer('"f": { }', only, named=True, constrained=True, overruled={1: "g"}, chooses=chooses)
    assert safe(checked(read, only)).arguments == (None if chooses else {})

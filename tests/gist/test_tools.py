import json

import pytest

from snugpack import SnugpackError
from snugpack.gist.data.signature import Malformed
from snugpack.gist.data.tools import listed, read_tool

PARAMETERS = {
    "type": "object",
    "$defs": {"Area": {"type": "string", "enum": ["bar", "terrace"]}},
    "properties": {
        "city": {"type": "string", "description": "City"},
        "seats": {"type": "integer"},
        "tip": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "area": {"anyOf": [{"$ref": "#/$defs/Area"}, {"type": "null"}], "description": "Where to sit"},
        "floor": {"enum": [0, 1, True]},
        "quiet": {"type": "boolean"},
        "guests": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["city"],
}
FUNCTION = {"name": "book", "description": "Book a table", "parameters": PARAMETERS}
TOOL = read_tool(FUNCTION, "key")
IDS = {argument.name: slot for slot, argument in TOOL.signature.arguments.items()}


def test_enums_and_booleans_get_value_gists_and_other_types_are_described():
    slots = {name: next(s for s in TOOL.documentation.slots if s.id == slot) for name, slot in IDS.items()}
    shown = {name: sorted(text for _, text in slot.values) for name, slot in slots.items() if slot.values}
    assert shown == {"area": ["bar", "null", "terrace"], "floor": ["0", "1", "True"], "quiet": ["False", "True"]}
    assert (slots["city"].description, slots["seats"].description) == ("City", "seats (integer)")
    assert slots["guests"].description == 'guests (array {"items": {"type": "string"}})'


@pytest.mark.parametrize("floor", [1, True])
def test_a_call_survives_the_trip_through_ids(floor):
    call = {"city": "12", "seats": 2, "tip": 1.5, "area": None, "floor": floor, "quiet": False, "guests": ["Zoë"]}
    answer = TOOL.answer(call)
    assert all(json.loads(answer)[IDS[name]].startswith(f"{IDS[name]}.") for name in ("area", "floor", "quiet"))
    assert json.dumps(TOOL.signature.read(answer)) == json.dumps(call)


def test_ids_depend_on_the_key():
    assert len({read_tool(FUNCTION, str(key)).documentation for key in range(5)}) == 5
    reordered = PARAMETERS | {"properties": dict(reversed(PARAMETERS["properties"].items()))}
    assert read_tool(FUNCTION | {"parameters": reordered}, "key") == TOOL


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [("seats", "2", 2), ("seats", 2.0, 2), ("tip", "0.5", 0.5), ("city", 10115, "10115"), ("guests", '["A"]', ["A"])],
)
def test_the_schema_restores_types(name, written, value):
    found = TOOL.signature.read(json.dumps({IDS[name]: written}))[name]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        "[" * 100_000,
        '{"s99": 1}',
        *(f'{{"{IDS["seats"]}": {value}}}' for value in ['"two"', "true", "2.5", f'1, "{IDS["seats"]}": 2']),
        *(f'{{"{IDS["tip"]}": {value}}}' for value in ["NaN", "1e999"]),
        *(f'{{"{IDS["area"]}": {value}}}' for value in ['"bar"', f'"{IDS["quiet"]}.0"', "[]"]),
    ],
    ids=lambda text: text[:20],
)
def test_output_that_is_no_call_is_malformed(text):
    with pytest.raises(Malformed):
        TOOL.signature.read(text)


@pytest.mark.parametrize("tools", [FUNCTION, [FUNCTION], {"tools": [{"type": "function", "function": FUNCTION}]}])
def test_tools_may_come_bare_wrapped_or_in_a_request(tools):
    assert listed(tools) == listed({"jsonrpc": "2.0", "result": {"tools": [FUNCTION]}}) == [FUNCTION]


def of_one(schema):
    return {"parameters": {"type": "object", "properties": {"x": schema}}}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ({"parameters": {"type": "array"}}, '"type": "object"'),
        ({"parameters": {"oneOf": [{"type": "object"}]}}, "name each argument"),
        ({"parameters": PARAMETERS["properties"] | {"area": {"type": "string"}}}, 'name each argument in "properties"'),
        ({"Parameters": PARAMETERS}, 'where "parameters" belongs'),
        (of_one({"$ref": "#/properties/x"}), "refers to itself"),
        (of_one({"$ref": "other.json#/Area"}), "does not point into"),
        (of_one({"$ref": "#/$defs/Gone"}), "has no schema there"),
        (of_one({"enum": []}), "one value or more"),
        (of_one({"enum": list(range(5000))}), "5,000 values, over the limit"),
        (of_one({"type": "str"}), "type 'str'"),
        (of_one("string"), "described by a schema"),
    ],
)
def test_a_definition_we_cannot_express_is_refused_by_name(function, message):
    with pytest.raises(SnugpackError, match=f"the tool f cannot be expressed: .*{message}"):
        read_tool({"name": "f"} | function, "")


@pytest.mark.parametrize(
    ("call", "message"),
    [({"seat": 2}, "Did you mean seats"), ({"area": "roof"}, "not an allowed value")],
)
def test_a_training_call_outside_its_schema_is_refused(call, message):
    with pytest.raises(SnugpackError, match=message):
        TOOL.answer(call)


def test_what_a_server_gives_in_place_of_all_its_tools_is_named(caplog):
    with pytest.raises(SnugpackError, match=r"server's error.*Method not found"):
        listed({"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "Method not found"}})
    with pytest.raises(SnugpackError, match="tools/list"):
        listed({"mcpServers": {"files": {"command": "serve"}}})
    assert listed({"result": {"tools": [{"name": "f"}], "nextCursor": "2"}}) == [{"name": "f"}]
    assert "one page" in caplog.text

"""The converter's offers of several functions, and the dialogues that share them."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from snugpack import SnugpackError
from snugpack.gist.data.sources import read_cases
from snugpack.settings.data import Data
from snugpack.settings.gist import Gist

(OWN,) = json.loads((Path(__file__).parents[2] / "examples/sgd/train/schema.json").read_text())[:1]
INTENT, SIZE = OWN["intents"][0]["name"], len(OWN["intents"])
SLOT = OWN["intents"][0]["required_slots"][0]
SERVICES = {"A_1": "A", "A_2": "Twin", "B_1": "B", "C_1": "C", "D_1": "D"}  # and what its functions' names begin with


def turn(service, calls=True):
    state = {"active_intent": SERVICES[service] + INTENT if calls else "NONE", "slot_values": {SLOT: ["dontcare"]}}
    return {"speaker": "USER", "utterance": "x", "frames": [{"service": service, "state": state}]}


@pytest.fixture
def convert(cli, tmp_path):
    def run(dialogues, *flags):
        (source := tmp_path / "sgd" / "train").mkdir(parents=True)
        schema = [
            OWN | {"service_name": name, "intents": [one | {"name": start + one["name"]} for one in OWN["intents"]]}
            for name, start in SERVICES.items()
        ]
        (source / "schema.json").write_text(json.dumps(schema))
        numbered = [{"dialogue_id": str(n), "turns": turns} for n, turns in enumerate(dialogues)]
        (source / "dialogues_1.json").write_text(json.dumps(numbered))
        cli("gist", "convert", source.parent, "--out", tmp_path, "--use_index", f"--other_functions={2 * SIZE}", *flags)
        return read_cases(str(tmp_path / "train.json"), Data(), split="train", seed=0, gist=Gist(keep_names=True))

    return run


def names(case):
    return {tool.signature.name for tool in case.tools}


def test_other_functions_are_offered_and_some_turns_need_no_call(convert, tmp_path):
    cases = convert([[turn("A_1"), turn("A_1", calls=False)]] * 600, "--no_calls", "--meaningless_names=0.5")
    offers = list(map(names, cases))
    real = {start + intent["name"] for intent in OWN["intents"] for start in "ABCD"}
    assert all(offer <= real or all(re.fullmatch(r"f\d+", n) for n in offer) for offer in offers)
    assert all(case.answer == "none" for case in cases[1::2]) and offers[::2] == offers[1::2]
    assert all(
        (case.answer == "none") == (f"A{INTENT}" not in names(case)) for case in cases[::2] if names(case) <= real
    )
    for declined in False, True:  # the number of tools does not give the answer away
        assert {len(c.tools) for c in cases[::2] if (c.answer == "none") == declined} == {1, SIZE, 2 * SIZE, 3 * SIZE}
    called = {re.sub(r"\d+", "", f"{call.name} {call.forms}") for case in cases for call in case.calls}
    assert called == {"f {'s': ['dontcare']}", f"A{INTENT} {{'{SLOT}': ['dontcare']}}"}
    with pytest.raises(SnugpackError, match=r"gist\.keep_names=true"):
        read_cases(str(tmp_path / "train.json"), Data(), split="train", seed=0)


def test_the_dialogues_of_a_draw_share_their_offers_across_services(convert, tmp_path):
    cases = convert([[turn(service)] for service in SERVICES for _ in range(12)], "--dialogues_per_draw=3")
    callers = defaultdict(Counter)
    for case, record in zip(cases, json.loads((tmp_path / "train.json").read_text()), strict=True):
        callers[record["draw"], frozenset(tool.documentation for tool in case.tools)][case.calls[0].name] += 1
    assert len(callers) == 4 * 2
    for (_, offer), calls in callers.items():
        assert calls == {one.name: 3 for one in offer if one.name.endswith(INTENT)}


def test_no_stranger_could_serve_what_the_dialogue_asked_before(convert):
    cases = convert([[turn("A_1"), turn("B_1")]] * 100, "--no_calls")
    assert any(f"B{INTENT}" in names(case) for case in cases[::2])
    assert not any(name.startswith(("A", "Twin")) for case in cases[1::2] for name in names(case))

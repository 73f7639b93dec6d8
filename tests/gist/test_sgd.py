import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from snugpack import SnugpackError
from snugpack.gist.data.documentation import read_instruction
from snugpack.gist.data.records import read_record
from snugpack.gist.data.sgd import Conversion, convert

EXAMPLE = Path(__file__).parents[2] / "examples" / "sgd"


def converted(out, split="dev", source=EXAMPLE, **flags):
    convert(source, out, Conversion(**flags))
    return json.loads((out / f"{split}.json").read_text(encoding="utf-8"))


def test_a_sample_is_a_user_turns_last_frame_with_the_intents_slots(tmp_path):
    records = converted(tmp_path, json_instruction=True)
    # Turn 0 of 2_00000 names no slot, and its turn 6 has no intent.
    assert [r["uid"] for r in records] == ["2_00000:2", "2_00000:4", "2_00001:0", "2_00001:2"]
    record = records[1]
    assert record["input"].startswith("USER: I am hungry. SYSTEM: ") and record["input"].endswith("at noon.")
    assert (record["service"], record["function"], record["turn"]) == ("Tables_1", "BookTable", 4)
    assert json.loads(record["output"]) == {"city": "Leeds", "seats": "2", "time": "noon"}  # price is not documented
    assert record["parameters"]["time"] == ["noon", "12 pm"]
    assert set(json.loads(record["instruction"])["slot_values"]) == {"city", "seats", "time"}
    assert [(r["service"], r["seen"]) for r in records[2:]] == [("Tables_1", True), ("Cabs_1", False)]
    assert "CC BY-SA 4.0" in (tmp_path / "NOTICE.txt").read_text()


def test_ids_are_listed_in_order_and_map_back_to_the_state(tmp_path):
    plain = converted(tmp_path)
    for named, record in zip(plain, converted(tmp_path, use_index=True, json_instruction=True), strict=True):
        slots = json.loads(record["instruction"])["slot_values"]
        assert list(slots) == sorted(slots) and all(re.fullmatch(r"s\d", slot) for slot in slots)
        assert read_record(record, "", 1).tool.signature.read(record["output"]) == json.loads(named["output"])
        for slot, value in json.loads(record["output"]).items():
            assert value in slots[slot].get("categorical_values", [value]) or value == "dontcare"
    assert json.loads(plain[0]["output"])["price"] == "dontcare"


def test_ids_follow_the_seed_and_are_drawn_per_dialogue_or_per_sample(tmp_path):
    def ids(**flags):
        records = converted(tmp_path, use_index=True, **flags)[:3]
        return [next(slot for slot, name in r["names"].items() if name == "city") for r in records]

    per_dialogue, per_sample = ([ids(seed=seed, shuffle=way) for seed in range(8)] for way in ("dialogue", "sample"))
    assert per_dialogue[3] == ids(seed=3)
    assert all(a == b for a, b, _ in per_dialogue) and any(b != c for _, b, c in per_dialogue)
    assert any(a != b for a, b, _ in per_sample)


@pytest.mark.parametrize("use_index", [False, True])
def test_a_line_of_text_documents_the_same_as_json(tmp_path, use_index):
    lines, objects = (converted(tmp_path, use_index=use_index, json_instruction=flag) for flag in (False, True))
    for line, record in zip(lines, objects, strict=True):
        assert read_instruction(line["instruction"]).slots == read_instruction(record["instruction"]).slots
        assert read_instruction(record["instruction"]).as_line() == line["instruction"]


def test_the_prompt_quotes_the_dialogue_and_gives_the_date(tmp_path):
    bare, cued = converted(tmp_path)[0], converted(tmp_path, add_prompt="v1")[0]
    assert cued["input"].startswith(f'"{bare["input"]}"') and "2019-03-01" in cued["input"]


@pytest.fixture
def source(tmp_path):
    return Path(shutil.copytree(EXAMPLE, tmp_path / "sgd"))


def reword(source):
    for variant in range(1, 6):
        for split in "train", "dev":
            schema = json.loads((source / split / "schema.json").read_text())
            for service in schema:
                service["service_name"] += str(variant)
                for part in service["slots"] + service["intents"]:
                    part.update(name=f"{part['name'][::-1]}{variant}", description=f"Wording {variant}")
            path = source / f"sgd_x/data/v{variant}/{split}/schema.json"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(schema))


def test_sgd_x_rewords_by_position_and_keeps_the_answers(source, tmp_path):
    reword(source)
    plain = converted(tmp_path, use_index=True)
    for variant in range(1, 6):
        records = converted(tmp_path, f"v{variant}/dev", source, dataset_name="sgd_x", use_index=True)
        assert [(r["uid"], r["output"], r["seen"]) for r in records] == [
            (r["uid"], r["output"], r["seen"]) for r in plain
        ]
        assert records[1]["function"] == f"elbaTkooB{variant}" and f"emit{variant}" in records[1]["parameters"]
        assert records[1]["instruction"].count(f"Wording {variant}") == 4


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dev/schema.json", None, r"schema .*dev.schema.json is missing"),
        ("sgd_x/data/v4/dev/schema.json", None, r"schema .*v4.dev.schema.json is missing"),
        ("sgd_x/data/v2/dev/schema.json", "[]", "does not list as many services"),
        ("dev/schema.json", '[{"service_name": "A"}]', "'description' is missing"),
        ("dev/dialogues_001.json", "[{", "dialogues_001.json is not valid JSON"),
        ("dev/dialogues_001.json", '[{"dialogue_id": "1"}]', "dialogue 1: .*'turns' is missing"),
    ],
)
def test_a_damaged_source_is_named_and_the_old_output_survives(source, tmp_path, file, content, message):
    reword(source)
    before = converted(tmp_path / "out", "v1/dev", source, dataset_name="sgd_x")
    (source / file).unlink() if content is None else (source / file).write_text(content)
    with pytest.raises(SnugpackError, match=message):
        convert(source, tmp_path / "out", Conversion(dataset_name="sgd_x"))
    assert json.loads((tmp_path / "out/v1/dev.json").read_text()) == before
    assert not list(tmp_path.glob("out/**/.*"))


def test_real_sgd_gives_the_known_number_of_dev_samples(tmp_path):
    archive = Path(os.environ.get("SNUGPACK_DATA", "")) / "sgd.tar.xz"
    if not archive.is_file():
        pytest.skip("SNUGPACK_DATA does not hold sgd.tar.xz")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, (member for member in tar if member.name.startswith("sgd/dev")), filter="data")
    records = converted(tmp_path / "out", source=tmp_path / "sgd", use_index=True)
    assert len(records) == 16_627
    for record in records:
        case = read_record(record, "", 1)
        assert (
            case.calls[0].forms == record["parameters"] and case.tool.documentation.as_line() == record["instruction"]
        )

import bz2
import gzip
import io
import json
import lzma
import random
import re

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from snugpack import SnugpackError
from snugpack.data.files import scanner
from snugpack.data.files.find import find_source, read_rows, source_of
from snugpack.data.files.findings import Findings
from snugpack.data.files.json_rows import read_json
from snugpack.data.files.row import MOST_CHARACTERS
from snugpack.settings.data import Data

ROWS = [{"prompt": "007", "completion": "NA"}, {"prompt": 'a, "b";\nc é', "completion": "1.50"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,completion\n007,NA\n"a, ""b"";\nc é",1.50\n'
WANTED = ("prompt", "completion", "text")


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.fields for row in read_rows(str(path), wanted=WANTED)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").replace("prompt", " Prompt")),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl", LINES.replace("\n", "")),
        ("a.jsonl", LINES.replace("\n", ",\n")),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.csv", CSV),
        ("a[1].csv", "\ufeff" + CSV.replace("\n", "\r\n").replace("prompt", "PROMPT ") + ",\r\n"),
        ("a.csv", 'My export, 2024\n\nprompt;completion;\n007;NA;\n;;\n"a, ""b"";\nc é";1.50;\n'),
        ("a.csv", "# Exported: today, by me\nRows:,2\n" + CSV),
        ("a.csv", 'sep=|\nprompt|completion\n007|NA\nprompt|completion\n"a, ""b"";\nc é"|1.50\n'),
        ("a.csv", 'prompt, completion\n007, NA\n"a, ""b"";\nc é", 1.50'),
        ("a.tsv", 'prompt\tcompletion\n007\tNA\n"a, ""b"";\nc é"\t1.50\n'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_a_json_value_keeps_every_digit_and_its_dates(tmp_path):
    plan = '{"x": 9.507042253521128, "y": [1.50, 1e-7, 0.12345678901234567890123], "on": "2019-03-01", "é": null}'
    (tmp_path / "a.jsonl").write_text(f'{{"completion": {plan}}}', encoding="utf-8")
    assert next(read_rows(str(tmp_path / "a.jsonl"))).text("completion") == plan


def test_parquet_and_saved_data_sets_lose_the_nulls_that_arrow_adds(tmp_path):
    rows = [{"prompt": "a", "completion": {"x": 1}}, {"prompt": "b", "completion": {"y": "z"}}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    datasets.DatasetDict(train=datasets.Dataset(pyarrow.Table.from_pylist(rows))).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == rows


@pytest.mark.parametrize(
    ("sample_by", "texts"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("document", ["a\nb\n\nc"])]
)
def test_plain_text_is_cut_as_asked(tmp_path, sample_by, texts):
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r\n\r\nc\r\n")
    assert [row.text("text") for row in find_source(str(tmp_path / "a.txt")).rows(sample_by=sample_by)] == texts


def test_a_folder_gives_its_data_files_in_order_and_keeps_splits_apart(tmp_path, caplog):
    for name in "b.txt", "a.txt", "README.md", "._a.txt", "photo.png", "paper.pdf":
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == [{"text": "a.txt"}, {"text": "b.txt"}]
    assert "paper.pdf" in caplog.text and "photo.png" not in caplog.text  # which a row may name
    for name in "train-01.txt", "test.txt":
        (tmp_path / name).write_text(name)
    with pytest.raises(SnugpackError, match="the names do not tell"):
        read(tmp_path)
    for name in "a.txt", "b.txt":
        (tmp_path / name).unlink()
    assert read(tmp_path) == [{"text": "train-01.txt"}]
    assert [row.text("text") for row in read_rows(str(tmp_path), split="eval")] == ["test.txt"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_data_sets_json_goes_through_our_own_parser(tmp_path, monkeypatch, streaming):
    (tmp_path / "train.jsonl").write_text('{"text": 9.507042253521128}\n')
    (tmp_path / "test.jsonl").write_text('{"text": "2019-03-01"}\n')
    find = datasets.load_dataset_builder
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda name, config: find(str(tmp_path), cache_dir=tmp_path / ".c")
    )
    for split, text in ("train", "9.507042253521128"), ("eval", "2019-03-01"):
        source = find_source("owner/name", split=split, streaming=streaming)
        assert [row.text("text") for row in source.rows()] == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "x",\n', "a.jsonl, row 4: not valid JSON"),
        ("a.jsonl", LINES + '"just text"\n', "row 3: a row must be an object"),
        ("a.jsonl", '{"a": 1, "A": 2}', "row 1: two fields have the same name"),
        ("a.jsonl", '{"a": {"b": 1, "b": 2}}', "row 1: the key 'b' appears twice"),
        ("a.jsonl", '{"a": 1}, "b": 2}', "row 1: not valid JSON"),
        ("a.jsonl", LINES.encode("utf-16-le"), "row 1: a zero byte"),
        ("a.jsonl", '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "row 1: not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], r"row 2 \(line 8\): not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "not valid JSON"),
        ("a.json", json.dumps(ROWS) + json.dumps(ROWS), "after the array"),
        ("a.csv", CSV + "x,y,z\n", "row 5: 3 cells under 2 headings"),
        ("a.csv", CSV + "Total\n", "row 5: 1 cells under 2 headings"),
        ("a.csv", CSV + '"open,y\nz,z\n', "row 5: unexpected end of data"),
        ("a.csv", "text,Text\na,b\n", "same name"),
        ("a.csv", CSV.encode("cp1252"), "row 4: not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "row 1: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "Cannot read"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.xlsx", "PK", "not a whole .xlsx workbook"),
        ("a.xls", "PK", "does not end in one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_message_with_its_row(tmp_path, name, content, message):
    with pytest.raises(SnugpackError, match=message):
        read(tmp_path / name, content)


def test_a_row_over_the_size_limit_is_refused(tmp_path):
    with pytest.raises(SnugpackError, match="row 2: over 16,777,216 characters"):
        read(tmp_path / "a.txt", "a\n" + "b" * (MOST_CHARACTERS + 1))


def entries(text):
    found = read_json(io.StringIO(text), "a", WANTED, Findings("a", ["a"]))
    return [(number, value if isinstance(value, dict) else None) for number, value in found]


def test_json_objects_may_break_between_any_two_tokens(monkeypatch):
    rng = random.Random(0)
    rows = [{"prompt": "{\n", "completion": [{"a": -12.5, "b": True}, {}]}] * 3
    for _ in range(100):
        monkeypatch.setattr(scanner, "_CHUNK", rng.randint(1, 40))
        for whole in rows, [rows], [{"data": rows}]:
            pieces = [piece for value in whole for piece in json.JSONEncoder().iterencode(value)]
            text = "".join(piece + rng.choice(["", "", "\n", "\n\n "]) for piece in pieces)
            assert [value for _, value in entries(text)] == rows


def test_a_line_cut_anywhere_costs_that_row_alone():
    line = json.dumps(row := {"text": [{"a": "b}"}, 1], "c": {"d": None}})
    for end in range(1, len(line)):
        assert entries(f"{line[:end]}\n{line}\n{line[:end]}\n {line}\n") == [(1, None), (2, row), (3, None), (4, row)]


def test_a_broken_object_over_several_lines_is_one_bad_row():
    text = json.dumps(row := {"text": [{"a": 1}, {"a": 2}]}, indent=2)
    assert entries(f"{text.replace('1', '1 1')}\n{text}") == [(1, None), (11, row)]


def test_the_limit_is_on_a_row_wherever_it_stands_and_not_on_a_file(monkeypatch):
    monkeypatch.setattr(scanner, "MOST_CHARACTERS", 200)
    monkeypatch.setattr(scanner, "_CHUNK", 16)
    long, rows = json.dumps({"text": "a" * 2000}), [{"text": "a"}] * 50
    assert entries(f'{long}\n{{"text": "b"}}\n{long}') == [(1, None), (2, {"text": "b"}), (3, None)]
    for whole in rows, {"version": 1, "data": rows, "end": True}:
        assert [value for _, value in entries(json.dumps(whole))] == rows


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("word,kind\ntext,noun\nprompt,completion\n", {"word": "text", "kind": "noun"}),
        ("word,kind\n\ntext,noun\n", {"word": "text", "kind": "noun"}),
        ("Words\n\nword;kind\ntext;noun\n", {"word": "text", "kind": "noun"}),
        ("word\ntext\n", {"word": "text"}),
        ("text,kind\nprompt,completion\n", {"text": "prompt", "kind": "completion"}),
        ('word,kind\n"a\ntext\nb",c\n', {"word": "a\ntext\nb", "kind": "c"}),
        ("text\na;b\nc;d\n", {"text": "a;b"}),
    ],
)
def test_a_cell_that_spells_a_column_name_is_still_a_cell(tmp_path, content, first):
    assert read(tmp_path / "a.csv", content)[0] == first


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "gb18030"])
def test_an_encoding_is_used_when_it_is_named(tmp_path, encoding):
    for name, text in ("a.csv", CSV), ("a.json", json.dumps(ROWS, ensure_ascii=False)):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert [row.fields for row in source_of(Data(train=str(tmp_path / name), encoding=encoding)).rows()] == ROWS


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_damaged_anywhere_gets_one_message(tmp_path, ending, module):
    rng = random.Random(0)
    whole = module.compress("".join(f'{{"text": "{rng.random()}"}}\n' for _ in range(4000)).encode())
    for place in range(20, len(whole) - 20, len(whole) // 5):
        for damaged in whole[:place], whole[:place] + b"damage" + whole[place + 6 :]:
            with pytest.raises(SnugpackError, match="cut short or damaged"):
                read(tmp_path / f"a.jsonl.{ending}", damaged)


def test_a_row_of_totals_is_a_bad_row(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\ntotal,sum\nTotal,4\n")
    findings = Findings("a", ["a"])
    assert [row.number for row in find_source(str(tmp_path / "a.csv")).rows(WANTED, findings=findings)] == [2]
    assert re.search("row 3: .*total", str(findings.refusal()))


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(SnugpackError, match=r"Did you mean .*train\.jsonl"):
        read(tmp_path / "trian.jsonl")

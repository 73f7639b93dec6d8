"""Bad rows, and the cache."""

import json
import os

import pytest

from snugpack import SnugpackError
from snugpack.data import cache
from snugpack.data.causal_reading import CausalReading
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.reading import Stream
from snugpack.data.tokens import ExampleTokenizer
from snugpack.gist.data.sources import read_cases
from snugpack.gist.data.toy import toy_records
from snugpack.settings.data import Data
from tests.words import questions, small_tokenizer, write_rows

GOOD = '{"prompt": "a", "completion": "b", "label": 1}\n'
LONG = json.dumps({"prompt": "x " * 50, "completion": "b", "label": 1}) + "\n"
MIXED = GOOD + '{"prompt": "a",\n' + GOOD + LONG + "nonsense\n" + '{"prompt": "a"}\n' + LONG + GOOD


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SNUGPACK_CACHE", str(tmp_path / "cache"))


def reading(content=None, name="a.jsonl", encoder=False, **settings):
    if content is not None:
        with open(name, "w") as file:
            file.write(content)
    tokenizer = ExampleTokenizer(small_tokenizer(), 320)
    data = Data(train=name, max_length=32, **settings)
    return EncoderReading(data, tokenizer, labelled=True) if encoder else CausalReading(data, tokenizer)


@pytest.mark.parametrize("how", ["store", "encoder", "stream"])
def test_all_bad_rows_are_listed_by_cause(how):
    own = reading(MIXED, encoder=how == "encoder", streaming=how == "stream")
    with pytest.raises(SnugpackError, match=r"5 bad rows among its 8.*data\.bad_rows=skip") as caught:
        list(Stream(own)) if how == "stream" else own.store()
    lines = str(caught.value).splitlines()[1:]
    assert [line.partition(":")[0] for line in lines] == [f"  a.jsonl, row {number}" for number in (2, 4, 5, 6)]
    assert lines[1].endswith("Likewise row 7.")


@pytest.mark.parametrize("encoder", [False, True])
def test_skipped_rows_are_counted_also_from_the_cache_under_a_new_name(caplog, encoder):
    for name in "a.jsonl", "b.jsonl":
        store = reading(MIXED, name, encoder, bad_rows="skip").store()
        assert store.sources[:, 1].tolist() == [1, 3, 8] and store.facts.skipped_rows == 5
        assert f"{name}: skipped 5 of 8 rows" in caplog.text and f"{name}, row 6:" in caplog.text


def test_a_stream_that_is_left_early_tells_what_it_skipped(caplog):
    rows = iter(Stream(reading(MIXED, bad_rows="skip", streaming=True)))
    next(rows)
    rows.close()
    assert "rows as bad" in caplog.text


def test_gists_skip_bad_rows_too(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"a": 1}, *toy_records(2, "train"), {"instruction": 1}])
    assert len(read_cases([str(path)], Data(bad_rows="skip"), split="train", seed=0)) == 2
    with pytest.raises(SnugpackError, match="2 bad rows"):
        read_cases(str(path), Data(), split="train", seed=0)


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_a_fault_of_every_row_is_one_short_message(bad_rows):
    with pytest.raises(SnugpackError, match="row 1: no known layout") as caught:
        reading('{"q": "a"}\n' * 1000, bad_rows=bad_rows).store()
    assert "\n" not in str(caught.value) and "skip" not in str(caught.value)


def test_the_list_of_bad_rows_is_bounded():
    with pytest.raises(SnugpackError, match=r"300 bad rows(.|\n)*row 202 and 199 more\.$"):
        reading((GOOD + "{]\n") * 300).store()


@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: bytes(len(old)), None])
def test_a_damaged_cache_entry_is_made_again(tmp_path, damage):
    write_rows(tmp_path / "a.jsonl", questions(4))
    folder = reading().store().folder
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path, content in before.items():
        path.write_bytes(damage(content)) if damage else path.unlink()
        assert reading().store().folder == folder and path.read_bytes() == content


def test_a_hit_writes_nothing(monkeypatch):
    reading(GOOD).store()
    monkeypatch.setattr(cache, "FileLock", lambda path: open(os.path.join(os.devnull, "lock")))  # noqa: SIM115
    assert len(reading().store()) == 1
    with pytest.raises(SnugpackError, match="SNUGPACK_CACHE"):
        reading(GOOD * 2).store()


def test_a_file_edited_while_it_is_read_is_not_cached(tmp_path):
    own = reading(GOOD)
    records, stat = own.records, os.stat("a.jsonl")

    def edited():
        (tmp_path / "a.jsonl").write_text(GOOD.replace('"b"', '"c"'))
        os.utime("a.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return records()

    own.records = edited
    with pytest.raises(SnugpackError, match="changed while it was being read"):
        own.store()
    assert reading(GOOD).store().paths(0)[0].tokens[-2] == small_tokenizer().convert_tokens_to_ids("b")


def test_the_order_of_template_arguments_is_no_part_of_the_key():
    folders = {reading(GOOD, template_args=dict(pairs)).store().folder for pairs in (["ab", "cd"], ["cd", "ab"])}
    assert len(folders) == 1

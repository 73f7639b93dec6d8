"""What a file or a folder means under default settings."""

import csv
import json
import zipfile
from datetime import date, datetime, time

import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from snugpack import SnugpackError
from snugpack.data.causal_reading import CausalReading
from snugpack.data.files.find import read_rows, source_of
from snugpack.data.tokens import ExampleTokenizer
from snugpack.settings.data import Data
from tests.words import small_tokenizer, write_rows


def pairs_in(path, **settings):
    reading = CausalReading(Data(train=str(path), chat=False, **settings), ExampleTokenizer(small_tokenizer(), 320))
    found = [(example.prompt, example.completion) for _, (example,) in reading.examples()]
    if reading.findings.bad:
        raise reading.findings.refusal()
    return found


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


SHOWN = [
    (0.045, "0.0%", "4.5%"),
    (0.145, "0%", "15%"),
    (1067, "00000", "01067"),
    (2499.9, '"$"#,##0.00', "$2,499.90"),
    (-5.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(5.50)"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (0.999, "0.00", "1.00"),
    (3.5, 'General" kg"', "3.5 kg"),
    (4111111111111111, "General", "4111111111111111"),
    (True, "General", "TRUE"),
    (date(2024, 3, 1), "dd.mm.yyyy", "01.03.2024"),
    (date(2024, 3, 1), "[$-409]mmmm d, yyyy;@", "March 1, 2024"),
    (date(2024, 3, 1), "mm-dd-yy", "3/1/2024"),
    (datetime(2024, 3, 1, 9, 30), "YYYY-MM-DD HH:MM:SS", "2024-03-01 09:30:00"),
    (time(15, 4), "h:mm AM/PM", "3:04 PM"),
]


def test_a_cell_trains_as_it_is_shown(tmp_path):
    book = workbook(tmp_path / "a.xlsx", one=[["question", "answer"], *([code, value] for value, code, _ in SHOWN)])
    for (_, cell), (_, code, _) in zip(book.active.iter_rows(min_row=2), SHOWN, strict=True):
        cell.number_format = code
    book.save(tmp_path / "a.xlsx")
    assert pairs_in(tmp_path / "a.xlsx") == [(code, shown) for _, code, shown in SHOWN]
    book.active["B13"].number_format = "[$-407]d. mmmm yyyy"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(SnugpackError, match=r"row 13: answer shows the name of a month"):
        pairs_in(tmp_path / "a.xlsx")


def test_a_merged_cell_belongs_to_each_row_that_has_a_cell_of_its_own(tmp_path):
    rows = [["A title"], ["question", "answer"], ["q", "a"], [None, "b"], ["r", None], ["s", "c"], []]
    book = workbook(tmp_path / "a.xlsx", one=rows)
    for cells in "A1:B1", "A3:A4", "B4:B5", "A6:A7", "B6:B7":
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert pairs_in(tmp_path / "a.xlsx") == [("q", "a"), ("q", "b"), ("r", "b"), ("s", "c")]


def test_no_sheet_is_dropped_on_a_guess(tmp_path):
    path, heading = tmp_path / "a.xlsx", ["question", "answer"]
    sheets = {"Cover": [["Our data"]], "Jan": [heading, ["q", "a"]], "Feb": [heading[::-1], ["b", "r"]]}
    workbook(path, **sheets, test=[heading, ["held", "out"]])
    assert pairs_in(path) == [("q", "a"), ("r", "b")]
    workbook(path, **sheets, Mar=[["s", "c"], ["t", "d"]], Apr=[heading, ["u", None]])
    with pytest.raises(SnugpackError, match=r"\(sheet Mar\) has no known heading.*data\.config_name"):
        pairs_in(path)
    with pytest.raises(SnugpackError, match=r"a\.xlsx \(sheet Apr\), row 2: an answer is empty"):
        pairs_in(path, config_name="Jan,Apr")


@pytest.mark.parametrize("number", ["2000000000", "1048577", "2e9"])
def test_a_row_past_the_formats_last_is_refused(number, tmp_path):
    workbook(tmp_path / "plain.xlsx", one=[["question", "answer"], ["q", "a"]])
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as given, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as made:
        for name in given.namelist():
            made.writestr(name, given.read(name).replace(b"</sheetData>", f'<row r="{number}"/></sheetData>'.encode()))
    with pytest.raises(SnugpackError, match="ends at row 1,048,576"):
        pairs_in(tmp_path / "a.xlsx")


@pytest.mark.parametrize("line", ["Total,7", "TOTAL:,$7.00", "Grand total,7"])
def test_a_line_of_totals_is_a_bad_row(line, tmp_path):
    (tmp_path / "a.csv").write_text(f"question,answer\nCups?,3\nTotal,Der Gesamtbetrag\n{line}\n")
    with pytest.raises(SnugpackError, match="row 4: this is a line of totals"):
        pairs_in(tmp_path / "a.csv")


QUOTES = [
    [('"Stay, she said', "a"), ("plain", "b"), ('a screen of 27"', "c")],
    [("Which line?", '"Call me" is the first.'), ("How wide?", 'About 5" across.')],
    [("Who?", '"Nobody"'), ("Why?", "So.")],
    [("Who?", '"Nobody'), ("Why?", "So.")],
]


@pytest.mark.parametrize("rows", QUOTES)
@pytest.mark.parametrize("quoting", [None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tab_separated_file_reads_the_same_with_and_without_quoting(rows, quoting, tmp_path):
    lines = [("question", "answer"), *rows]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        if quoting is None:
            file.writelines("\t".join(line) + "\n" for line in lines)
        else:
            csv.writer(file, delimiter="\t", quoting=quoting).writerows([*lines, ("Two\nlines", "and a\ttab")])
    assert pairs_in(tmp_path / "a.tsv") == rows + [("Two\nlines", "and a\ttab")] * (quoting is not None)


def test_text_is_cut_where_its_samples_end(tmp_path):
    def samples(name, text, **settings):
        (tmp_path / name).write_text(text)
        return [row.fields["text"] for row in source_of(Data(train=str(tmp_path / name))).rows(**settings)]

    prose, code = "The server reads all of its settings from a\nfile when it starts.", "```\na = 1\n\nb = 2\n```"
    assert samples("a.md", f"# Setup\n\n{prose}\n\n{code}\n") == [f"# Setup\n\n{prose}\n\n{code}"]
    assert samples("a.md", f"{prose}\n\n{code}\n", sample_by="paragraph") == [prose, code]
    assert samples("a.txt", f"{prose}\n\n{prose}\n") == [prose, prose]
    queries = ["turn on the lights in the living room now", "play some music by a band that i like"]
    assert samples("a.txt", "\n".join(queries)) == queries


@pytest.mark.parametrize(
    "values", [[{"n": 2}, {"n": 2.5}], [{"a": 1, "b": None}, {"a": 1, "b": "x"}], [[1, 2], [0.5]], [7, 0.5]], ids=str
)
def test_an_answer_that_parquet_may_have_changed_stops_the_run(values, tmp_path):
    parquet.write_table(pa.table({"question": ["q", "r"], "answer": values}), tmp_path / "a.parquet")
    with pytest.raises(SnugpackError, match=r"row 1: answer .*data\.as_stored=true"):
        pairs_in(tmp_path / "a.parquet")
    assert len(pairs_in(tmp_path / "a.parquet", as_stored=True)) == 2
    texts = list(map(json.dumps, values))
    parquet.write_table(pa.table({"question": ["q", "r"], "answer": texts, "extra": values}), tmp_path / "a.parquet")
    assert [answer for _, answer in pairs_in(tmp_path / "a.parquet")] == texts


def folder_of(folder, names):
    for name in names:
        (folder / name).write_text(json.dumps({"text": name}) + "\n")
    return folder


def names_read(given, **settings):
    return [row.file.rpartition("/")[2] for row in source_of(Data(train=str(given), **settings)).rows()]


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("billing.jsonl dev_tools.jsonl refunds.jsonl unit_tests.jsonl", ""),
        ("billing.jsonl train_tickets.jsonl", "test.jsonl"),
        ("math_train.jsonl", "math_test.jsonl math_full.jsonl"),
        ("chats.jsonl", "chats_val.jsonl notes.txt TODO.md"),
        ("blood_test.txt liver.txt", "notes.txt"),
        ("evaluation.md intro.md testing.md training.md", "TODO.md"),
    ],
)
def test_a_folder_and_a_glob_train_what_their_owner_means(trained, others, pattern, tmp_path):
    folder_of(tmp_path, [*trained.split(), *others.split()])
    assert names_read(tmp_path / pattern) == trained.split()
    assert len(names_read(tmp_path / pattern, every_file=True)) == len(trained.split() + others.split())


@pytest.mark.parametrize(
    ("names", "doubtful"),
    [
        ("billing.jsonl", "blood_test.jsonl"),
        ("train.jsonl", "bus.jsonl"),
        ("chats.jsonl", "story.txt"),
        ("corpus.txt", "test_sentences.txt"),
    ],
)
def test_names_that_leave_a_doubt_stop_the_run_until_it_is_settled(names, doubtful, tmp_path):
    folder_of(tmp_path, [names, doubtful])
    with pytest.raises(SnugpackError, match=rf"{doubtful}.*data\.every_file=true"):
        names_read(tmp_path)
    assert names_read(tmp_path, eval=str(tmp_path / doubtful)) == [names]


def test_the_same_rows_in_another_format_are_read_once(tmp_path):
    rows = [{"question": f"q {n}\nmore", "answer": {"n": n}} for n in range(4)]
    write_rows(tmp_path / "chats.jsonl", rows)

    def export(name, own):
        with (tmp_path / name).open("w", newline="") as file:
            lines = [[n, row["question"], json.dumps(row["answer"])] for n, row in enumerate(own)]
            csv.writer(file).writerows([["id", "Question", "Answer"], *lines])

    export("export.csv", rows[::-1])
    export("more.csv", [{"question": "other", "answer": 1}])
    assert names_read(tmp_path) == ["chats.jsonl"] * 4 + ["more.csv"]
    export("export.csv", [*rows[:3], {"question": "mended", "answer": 1}])
    with pytest.raises(SnugpackError, match=r"export\.csv may be a copy of chats\.jsonl"):
        list(read_rows(str(tmp_path)))


@pytest.mark.parametrize("names", ["hr sales dev", "math_train math_test code", "train test sales"])
def test_no_topic_is_left_out_beside_what_looks_like_splits(names, tmp_path):
    folder_of(tmp_path, [f"{name}.jsonl" for name in names.split()])
    with pytest.raises(SnugpackError, match=f"{names.split()[-1]}.jsonl, and the names do not tell"):
        names_read(tmp_path)
    book = Workbook()
    for name in names.split():
        book.create_sheet(name).append(["text"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(SnugpackError, match=f"whether to train on {names.split()[-1]}"):
        names_read(tmp_path / "a.xlsx")


def test_a_backup_and_the_same_rows_as_chats_are_read_once(tmp_path):
    rows = [{"question": f"q {n}", "answer": "a"} for n in range(3)]
    for name in "data.jsonl", "data (1).jsonl":
        write_rows(tmp_path / name, rows)
    chats = [[{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "a"}] for row in rows]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    assert names_read(tmp_path) == ["data.jsonl"] * 3

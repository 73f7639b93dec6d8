import zipfile
from datetime import date

import openpyxl
import pytest

from snugpack import SnugpackError
from snugpack.data.files.find import source_of
from snugpack.data.files.findings import Findings
from snugpack.settings.data import Data


def read(path, sheets=None, split="train", **settings):
    if sheets:
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(path)
    source = source_of(Data(**{split: str(path)}, **settings), split)
    findings = Findings(source.name, source.files)
    rows = [(row.number, *row.fields.values()) for row in source.rows(["prompt", "completion"], findings=findings)]
    if findings.bad:
        raise findings.refusal()
    return rows, findings.unused()


def test_cells_become_the_text_that_was_typed(tmp_path):
    rows = [["Report"], [], ["Prompt", "Completion"], ["007", 7], [], [0.1 + 0.2, True], [date(2024, 1, 31)]]
    assert read(tmp_path / "a.xlsx", {"a": rows}) == ([(4, "007", "7"), (6, "0.3", "TRUE"), (7, "2024-01-31", "")], "")


def test_a_sheet_is_chosen_by_its_name_or_its_header(tmp_path):
    path = tmp_path / "a.xlsx"
    rows, unused = read(path, {"Notes": [["Read me"]], **{name: [["prompt"], [name]] for name in ("Test", "Rows")}})
    assert (rows, unused) == ([(2, "Rows")], "")
    assert read(path, split="eval")[0] == read(path, config_name="Test")[0] == [(2, "Test")]


@pytest.mark.parametrize(
    ("cell", "message"), [("#N/A", "holds the error #N/A"), ("=A2", "formula"), ("a" * 32_767, "cut off")], ids=range(3)
)
def test_a_cell_without_its_value_is_a_bad_row(tmp_path, cell, message):
    with pytest.raises(SnugpackError, match=f"row 2: completion .*{message}"):
        read(tmp_path / "a.xlsx", {"a": [["prompt", "completion"], ["a", cell]]})


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(17 << 20))
    with pytest.raises(SnugpackError, match="unpacks to 17 MB"):
        read(tmp_path / "a.xlsx")

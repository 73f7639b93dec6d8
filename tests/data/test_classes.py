import pytest

from snugpack import SnugpackError
from snugpack.data.classes import find_classes, label_text
from snugpack.data.files.row import Row


def classes_of(*values):
    labels = [label_text(Row({"label": value}, "rows.csv", 1), "label") for value in values]
    return find_classes(labels, lambda index: f"row {index + 1}")


def test_a_number_is_one_class_however_it_is_written():
    assert classes_of(10, "10", 10.0, " 10.00", "\uff11\uff10", "+2", -1) == ["-1", "+2", "10"]


def test_names_may_stand_beside_numbers():
    assert classes_of(1, 2, 1, 2, 1, "3+", "3+") == ["1", "2", "3+"]


@pytest.mark.parametrize("strays", [["about 1"], ["n/a", "n/a"], [float("nan")] * 2, ["#DIV/0!"] * 2])
def test_a_stray_among_numbers_is_not_made_a_class(strays):
    with pytest.raises(SnugpackError, match=r"row 6: .* stands among numbers"):
        classes_of(0, 1, 0, 1, 0, *strays)


@pytest.mark.parametrize("fraction", [0.5, "0,5"])
def test_a_fraction_is_not_made_a_class(fraction):
    with pytest.raises(SnugpackError, match=r"row 2: .*regression"):
        classes_of(0, fraction, 1)


def test_a_code_keeps_its_zeros_and_a_word_is_one_class_however_its_accents_are_composed():
    assert classes_of("010", "10", "007", 10) == ["007", "010", "10"]
    assert classes_of("caf\u00e9", "cafe\u0301", "tea") == ["caf\u00e9", "tea"]

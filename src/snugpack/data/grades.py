"""Columns that grade a row's answer, such as a reward, and how to tell them from columns that hold a class."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from snugpack.data.fields import as_number
from snugpack.data.files.row import Row

# Names are matched by their letters alone. Under the first, more is better.
_BETTER = re.compile(
    r"labels?|ktotag|verdict|status|feedback|thumbs(up)?|stars|helpfulness|correctness"
    r"|(is|was)?(correct|good|approved|accepted|passed|verified|valid|helpful|success(ful)?|resolved)"
    r"|(user|human|judge|answer|response|final|total|overall|outcome|quality|correctness|reward|avg|mean)?"
    r"(rewards?|scores?|ratings?|grade|quality)(overall)?"
)
_EITHER = re.compile(
    r".*(rewards?|scores?|ratings?|grade|quality)|(is|has)?(toxic(ity)?|flagged|harmful|unsafe|hallucinat(ed|ion)|wrong|bad)"
)
_OF_THE_PROMPT = re.compile(r"(difficulty|complexity|length|question|prompt|instruction|(up|down)grade).*")
_GOOD = {
    *("true", "yes", "y", "good", "desirable", "correct", "right", "pass", "passed", "approved", "accepted", "chosen"),
    *("up", "thumbs_up", "like", "helpful", "success", "\U0001f44d", "\u2713", "\u2714"),
}
_BAD = {
    *("false", "no", "n", "bad", "undesirable", "incorrect", "wrong", "fail", "failed", "rejected"),
    *("down", "thumbs_down", "dislike", "unhelpful", "failure", "\U0001f44e", "\u2717", "\u2718"),
}
_POOR = {"poor", "low", "terrible"}  # on a scale of words, whose passing grade is not known
_OFTEN_CLASSES = ("label", "labels", "status", "verdict")
_FEW_WORDS = 3  # a value of more is a comment, and no grade
_MOST_CLASSES = 64  # of distinct answers, beyond which they are no classes
_LEAST_ROWS = 4  # from which answers that follow a column one to one show that it holds their class
_WORD = re.compile(r"[\w+-]+(\.\d+)?")


def is_grade_name(column: str) -> bool:
    letters = _letters(column)
    return bool(_BETTER.fullmatch(letters) or _EITHER.fullmatch(letters)) and not _OF_THE_PROMPT.fullmatch(letters)


def grade_of(value: Any) -> float | None:
    """Return a number, with 1 and 0 for words such as ``good`` and ``bad``."""
    word = _spelling(value)
    return 1.0 if word in _GOOD else 0.0 if word in _BAD else as_number(word.replace(",", ".").removesuffix("%"))


@dataclass
class Column:
    """What the rows of a source have shown of one column that may grade them."""

    name: str
    values: Counter[str] = field(default_factory=Counter)
    where: dict[str, str] = field(default_factory=dict)  # the first row of each value
    by_answer: dict[str, set[str]] = field(default_factory=dict)  # the values that go with each, while there are few
    by_prompt: dict[int, str] = field(default_factory=dict)
    varies_for_a_prompt: bool = False
    is_in_every_answer: bool = True  # as a word, or as the yes or no that the answer opens with

    def add(self, row: Row, prompt: str, answer: str) -> None:
        value = _spelling(row.fields[self.name])[:100]
        self.values[value] += 1
        if len(self.where) <= _MOST_CLASSES:
            self.where.setdefault(value, row.where)
        if len(self.by_answer) <= _MOST_CLASSES:
            self.by_answer.setdefault(answer.strip().lower(), set()).add(value)
        self.varies_for_a_prompt |= self.by_prompt.setdefault(hash(prompt), value) != value
        if self.is_in_every_answer:
            words = [_spelling(word[0]) for word in _WORD.finditer(answer)]
            opens_so = words[:1] in (["yes"], ["no"]) and grade_of(words[0]) == grade_of(value)
            self.is_in_every_answer = value in words or opens_so

    def passing_grade(self) -> float | None:
        """Return the lowest grade to train, if the file tells it. ``-inf`` is for a column that grades nothing."""
        grades = {grade_of(value) for value in self.values}
        is_binary = grades <= {0, 1} or grades <= {-1, 1}
        is_constant = len(self.values) == 1 or (len(grades) == 1 and None not in grades)
        if self._holds_classes(grades, is_binary) or (is_constant and (not is_binary or self._are_all_fine(grades))):
            return -float("inf")
        if not is_binary or len(grades) == 1 or not _BETTER.fullmatch(_letters(self.name)):
            return None
        if not self.name.startswith("label") or self.varies_for_a_prompt:
            return 1
        in_words = all(value in _GOOD | _BAD for value in self.values)
        return 1 if in_words and not self._follows_answers() else None

    def _are_all_fine(self, grades: set[float | None]) -> bool:
        return grades == {1 if _BETTER.fullmatch(_letters(self.name)) else 0}

    def _holds_classes(self, grades: set[float | None], is_binary: bool) -> bool:
        if self.varies_for_a_prompt and is_binary:
            return False
        if self.is_in_every_answer:
            return True
        names_a_fault = not self.values.keys().isdisjoint((_BAD | _POOR) - {"no", "n", "false", "down"})
        if self.name in _OFTEN_CLASSES and not is_binary:
            has_fractions = any(grade % 1 > 0 for grade in grades if grade is not None)
            return self._follows_answers() or not (names_a_fault or has_fractions)
        if None in grades:
            are_comments = 2 * sum(len(value.split()) > _FEW_WORDS or value.endswith(".") for value in self.values)
            return self._follows_answers() or (are_comments > len(self.values) and not names_a_fault)
        if not self._follows_answers(least_rows=2):
            return False
        if all(grade_of(answer.rstrip(".")) is not None and not answer[:1].isdigit() for answer in self.by_answer):
            return True  # the answers are yes and no themselves
        are_names = all(answer.rstrip(".").isalpha() for answer in self.by_answer)
        in_numbers = all(as_number(value) is not None and value not in _GOOD | _BAD for value in self.values)
        return in_numbers and (self._follows_answers() or (are_names and self.name == "label"))

    def _follows_answers(self, least_rows: int | None = None) -> bool:
        """Whether each value has one answer, and each answer one value."""
        least_rows = least_rows or max(_LEAST_ROWS, 2 * len(self.values))
        one_each = len(self.by_answer) == len(self.values) and all(len(own) == 1 for own in self.by_answer.values())
        return one_each and self.values.total() >= least_rows

    def doubt(self) -> str:
        """Say why the run stops, and how to settle it."""
        known = sorted((grade, value) for value in self.where if (grade := grade_of(value)) is not None)
        if not _BETTER.fullmatch(_letters(self.name)):
            lowest = next(iter(self.where))
            remedy = (
                f"If more is better, give the least to train as data.at_least.{self.name}; or remove the bad rows and"
            )
        elif len(known) < len(self.where):
            lowest = next((value for value in self.where if value in _BAD | _POOR), next(iter(self.where)))
            remedy = "Remove the rows that are not to be learnt, and"
        else:
            lowest = known[0][1]
            remedy = f"Give the lowest grade to train, as in data.at_least.{self.name}={max(known[-1][0], 1):g}; or"
        return (
            f"{self.where[lowest]}: {self.name} is {lowest}, which may mark a bad answer. "
            f"{remedy} set data.ignore={self.name} to train every row."
        )


def _letters(column: str) -> str:
    """``Rating (1-5)`` gives ``rating``."""
    return re.sub(r"\(.*\)|[^a-z]", "", column)


def _spelling(value: Any) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip().lower())

"""Run the docs' commands and Python as written. Folders named like the hub's models stand in for them, tiny."""

import dataclasses
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from snugpack.recipe import read_recipe
from snugpack.settings.recipe import Recipe
from tests.oracle import PACKED, ROWS
from tests.words import command

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
COMPARED = "other-libraries.md"  # which a test of its own runs twice
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.name != COMPARED],
    ids=lambda p: p.name,
)
def test_a_pages_commands_run_in_order(page, stand_ins, tmp_path, monkeypatch):
    for folder in ROOT / "examples", ROOT / "recipes", *stand_ins.iterdir():
        shutil.copytree(folder, tmp_path / folder.name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
            continue
        for words in filter(
            None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
        ):
            if words[:2] == ["snugpack", "run"]:  # it takes its process over
                done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
                assert done.returncode == 0 and re.search(r"snugpack run saved [1-9]", done.stderr), done.stderr
            elif words[0] == "snugpack":
                result = command(*words[1:])
                is_random_call = words[1:3] == ["gist", "call"] and "The model wrote" in result.stderr
                assert result.exit_code == is_random_call, result.output
            elif words[0] == "python":
                monkeypatch.setattr(sys, "argv", words[1:])
                runpy.run_path(words[1], run_name="__main__")
            else:
                subprocess.run(words, check=True)


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_every_recipe_has_valid_keys(recipe):
    assert read_recipe([str(recipe)]) != Recipe()


def test_the_reference_names_every_key():
    def keys(kind, prefix):
        for field in dataclasses.fields(kind):
            nested = dataclasses.is_dataclass(field.type)
            yield from keys(field.type, f"{prefix}{field.name}.") if nested else [prefix + field.name]

    text = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert [key for key in keys(Recipe, "") if f"`{key}" not in text] == []


def test_the_table_of_models_names_every_tested_one():
    text = (ROOT / "docs" / "exactness.md").read_text("utf-8")
    assert [name for name in (*PACKED, *ROWS) if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    broken = []
    for page in ROOT / "README.md", *PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []

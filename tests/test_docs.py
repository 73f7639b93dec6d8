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
import transformers

from snugpack.recipe import read_recipe
from snugpack.settings.recipe import Recipe
from tests.oracle import PACKED, ROWS
from tests.words import command

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    import diffusers

    folder = tmp_path_factory.mktemp("hub")
    for name in "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct":
        config = transformers.AutoConfig.from_pretrained(name, num_key_value_heads=1, **SMALL)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)
    name = "distilbert/distilbert-base-uncased"
    config = transformers.DistilBertConfig(dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(32, block_out_channels=[8, 8], norm_num_groups=4, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "google/ddpm-cifar10-32")
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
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
            if words[0] == "snugpack":
                result = command(*words[1:])
                assert result.exit_code == 0, result.output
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

"""What a release stored opens with the result that it gave then. ``write.py`` made the files."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.release.write import RUNS, USES, use
from tests.words import command, logged

RELEASE = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


@pytest.mark.parametrize("task", RUNS)
def test_a_checkpoint_resumes_to_the_same_losses_dropout_included(task):
    result = command("train", *RUNS[task], f"training.output_dir={task}", "training.resume_from_checkpoint=true")
    assert result.exit_code == 0, result.output
    assert logged(Path(task)) == pytest.approx(EXPECTED[task], rel=1e-5)
    assert "Scoring" not in result.stderr  # DPO found its stored reference scores


def test_a_dpo_reference_of_other_tokens_is_scored_again_from_the_original_weights():
    wrong = {name: scores + 5 for name, scores in load_file("dpo/reference.safetensors").items()}
    save_file(wrong, "dpo/reference.safetensors", metadata={"format": "1", "origin": "tokens since corrected"})
    result = command("train", *RUNS["dpo"], "training.output_dir=dpo", "training.resume_from_checkpoint=true")
    assert "differ" in result.stderr
    assert logged(Path("dpo")) == pytest.approx(EXPECTED["dpo"], rel=1e-5)


def test_a_gist_file_gives_the_same_text_freely_and_a_valid_call_under_constraints():
    free = command(*USES["gist file"], "gist.constrain=false", "--json")
    assert free.exit_code == 1 and json.loads(free.stdout).items() >= EXPECTED["gist file"].items()
    call = use("gist file")
    assert call["fault"] is None and call["arguments"].keys() <= {"city", "seats", "area"}


@pytest.mark.parametrize("name", [name for name in USES if name != "gist file"])
def test_a_stored_file_gives_the_same_result(name):
    actual = use(name)
    for key, value in EXPECTED[name].items():
        assert actual[key] == (pytest.approx(value, rel=1e-5) if isinstance(value, float) else value), key

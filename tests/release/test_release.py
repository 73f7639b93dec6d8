"""What a release stored opens with the result that it gave then. ``write.py`` made the files."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.release.write import HERE, RELEASES, use
from tests.words import command, figures, logged


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """The release's results, with a copy of its files as the working folder."""
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "release"))
    return json.loads(Path("expected.json").read_text())


def resume(release, task):
    words = RELEASES[release].runs[task]
    return command("train", *words, f"training.output_dir={task}", "training.resume_from_checkpoint=true")


@pytest.mark.parametrize(("release", "task"), [(name, task) for name, own in RELEASES.items() for task in own.runs])
def test_a_checkpoint_resumes_to_the_same_losses_dropout_included(release, task, expected):
    result = resume(release, task)
    assert result.exit_code == 0, result.output
    assert logged(Path(task)) == pytest.approx(expected[task], rel=1e-5)
    assert "Scoring" not in result.stderr  # DPO found its stored reference scores


@pytest.mark.parametrize("release", RELEASES)
def test_a_dpo_reference_of_other_tokens_is_scored_again_from_the_original_weights(release, expected):
    wrong = {name: scores + 5 for name, scores in load_file("dpo/reference.safetensors").items()}
    save_file(wrong, "dpo/reference.safetensors", metadata={"format": "1", "origin": "tokens since corrected"})
    assert "differ" in resume(release, "dpo").stderr
    assert logged(Path("dpo")) == pytest.approx(expected["dpo"], rel=1e-5)


@pytest.mark.parametrize(("release", "constrain"), [("0.1.0", False), ("ca9cf97", True)])
def test_a_gist_file_gives_the_same_text(release, constrain, expected):
    """The models are random, so each answer is cut or no JSON, which is a fault."""
    result = command(*RELEASES[release].uses["gist file"], f"gist.constrain={constrain}", "--json")
    call, stored = json.loads(result.stdout), expected["gist file"]
    assert result.exit_code == 1 and call["fault"] and call["arguments"] is None
    assert all(call[key] == stored[key] for key in stored.keys() & {"name", "text", "missing", "cut", "left_out"})


USES = [(name, stored) for name, own in RELEASES.items() for stored in own.uses]


@pytest.mark.parametrize(("release", "stored"), [case for case in USES if case[1] != "gist file"])
def test_a_stored_file_gives_the_same_result(release, stored, expected):
    actual = use(RELEASES[release].uses[stored])
    for key, value in expected[stored].items():
        assert actual[key] == (pytest.approx(value, rel=1e-5) if isinstance(value, float) else value), key


@pytest.mark.parametrize("release", ["ca9cf97"])
def test_a_classifiers_adapter_keeps_the_names_of_its_classes(release, expected):
    assert figures("merge", "model.name=classify")["merged"]
    names = json.loads(Path("classify/merged/config.json").read_text())["id2label"]
    assert list(names.values()) == ["blame", "neither", "praise"]

"""The manual's recipes for other libraries, as written, against the same code with packing switched off."""

import shutil
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from lm_eval.tasks import TaskManager

import snugpack
from tests.oracle import distance
from tests.test_docs import BLOCK, ROOT

RECIPES = [code for _, code in BLOCK.findall((ROOT / "docs" / "other-libraries.md").read_text("utf-8"))]


def lightning_update(names):
    start = names["Tuner"]().parameters()
    return torch.cat([(new - old).flatten() for new, old in zip(names["tuner"].parameters(), start, strict=True)])


def embedders_loss(names):
    return torch.tensor(names["trained"].training_loss)


def harness_scores(names):
    return torch.tensor([[score for score, _ in row["filtered_resps"]] for row in names["scores"]["samples"]["sums"]])


@pytest.mark.parametrize(
    ("number", "result", "most"), [(0, lightning_update, 0.35), (1, embedders_loss, 0.95), (2, harness_scores, 0.2)]
)
def test_a_recipe_gives_the_stock_result_with_fewer_tokens(number, result, most, stand_ins, tmp_path, monkeypatch):
    for folder in ROOT / "examples", *stand_ins.iterdir():
        shutil.copytree(folder, tmp_path / folder.name)
    monkeypatch.chdir(tmp_path)
    without_index = partial(TaskManager, include_defaults=False)  # its own tasks are thousands of files to read
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", without_index)
    packed, results, saved = snugpack.packed, [], []
    for mode in "off", "auto":

        @contextmanager
        def in_mode(holder, mode=mode):
            with packed(holder, snugpack.Packing(mode=mode)) as savings:
                saved.append(savings)
                yield

        monkeypatch.setattr(snugpack, "packed", in_mode, raising=False)
        exec(RECIPES[number], names := {})
        results.append(result(names))
    assert distance(results[1], results[0]) < 1e-4 and saved[1].computed < most * saved[1].padded

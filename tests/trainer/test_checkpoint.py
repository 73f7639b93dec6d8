import json

import pytest
import torch
import transformers

from snugpack import Packing, SnugpackError
from tests.models.test_multimodal import tiny_multimodal
from tests.oracle import random_rows, tiny_model
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, trained

SAVING = {"save_strategy": "steps", "save_steps": 1}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("order", ["trainer", "grouped"])
@pytest.mark.parametrize("fatal", [3, 4, 5])
def test_a_run_that_dies_while_saving_resumes_to_the_same_losses(tmp_path, monkeypatch, order, fatal):
    def make(folder):
        model = tiny_model(attention_dropout=0.2)
        return packed_trainer(arguments(folder, **SAVING), model=model, packing=Packing(order=order))

    expected = trained(make(tmp_path / "whole"))
    save = transformers.Trainer._save_rng_state

    def die(trainer, folder):
        if trainer.state.global_step == fatal:
            raise KeyboardInterrupt
        save(trainer, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transformers.Trainer, "_save_rng_state", die)
        make(tmp_path / "broken").train()
    assert f"checkpoint-{fatal}" not in names(tmp_path / "broken")
    assert_same_history(trained(make(tmp_path / "broken"), resume_from_checkpoint=True), expected)
    assert names(tmp_path / "broken") == names(tmp_path / "whole")


def test_resuming_keeps_the_stored_budget_and_refuses_a_newer_format(tmp_path):
    packed_trainer(arguments(tmp_path, max_steps=1, **SAVING), packing=Packing(budget=77)).train()
    trainer = packed_trainer(arguments(tmp_path, max_steps=2, **SAVING))
    trainer.train(resume_from_checkpoint=True)
    assert trainer.budget == 77
    (tmp_path / "checkpoint-2" / "snugpack.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SnugpackError, match="newer snugpack"):
        trainer.train(resume_from_checkpoint=True)


def test_rotation_keeps_the_best_checkpoint_under_its_final_name(tmp_path):
    settings = {"eval_strategy": "steps", "save_total_limit": 2, "load_best_model_at_end": True, **SAVING}
    args = arguments(tmp_path, metric_for_best_model="order", greater_is_better=False, **settings)
    counter = iter(range(100))
    trainer = packed_trainer(args, eval_dataset=random_rows(2), compute_metrics=lambda _: {"order": next(counter)})
    trainer.train()
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-6"]
    for name in names(tmp_path):
        state = json.loads((tmp_path / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-1")


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random_rows(11))


@pytest.mark.parametrize("step", [2, 3, 4, 5])
def test_a_stream_goes_on_in_the_round_that_it_had_reached(tmp_path, step):
    def make():
        args = arguments(tmp_path, max_steps=5, **SAVING)
        return packed_trainer(args, model=tiny_model(attention_dropout=0.2), train_dataset=Rows())

    expected = trained(make())
    assert_same_history(trained(make(), resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}")), expected)


def test_weights_that_are_saved_under_their_publishers_names_are_resumed(tmp_path):
    first, second = (
        packed_trainer(
            arguments(tmp_path, max_steps=1, **SAVING), model=tiny_multimodal("llava"), packing=Packing(mode="off")
        )
        for _ in "ab"
    )
    first.train()
    second.train(resume_from_checkpoint=True)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)

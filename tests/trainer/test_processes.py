import json
from importlib.util import find_spec

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.processes import launch
from tests.losses.test_dpo import PAIRS
from tests.oracle import distance
from tests.trainer.runs import assert_same_history
from tests.words import figures, logged, model_folder, questions, write_rows


def commands(folder):
    """Runs whose steps do not depend on the number of processes. The two-process runs stop halfway and resume."""
    common = ["training.learning_rate=1e-3", "training.lr_scheduler_type=constant", "training.max_steps=4"]
    text = [f"model.name={folder / 'base'}", *common]
    return {
        "dpo": [*text, "task=dpo", f"data.train={folder / 'pairs.jsonl'}", "data.chat=false", "packing.budget=17"],
        "grouped": [*text, f"data.train={folder / 'rows.jsonl'}", "packing.order=grouped"],
        "gist": [*text, "task=gist", "gist.toy=true", "gist.reconstruct=0.5"],
    }


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_processes_make_the_stock_trainers_run(tmp_path, engine):
    if engine.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs the deepspeed extra")
    model_folder(tmp_path / "base", max_position_embeddings=2048)
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    write_rows(tmp_path / "rows.jsonl", questions(9))  # the last step has one sample for two processes
    launch("-m", "tests.trainer.two_processes", str(tmp_path), engine)
    for expected, actual in json.loads((tmp_path / "results.json").read_text()).values():
        assert_same_history(actual, expected)
    for name, words in commands(tmp_path).items():
        alone = tmp_path / f"{name}-alone"
        figures(
            "train",
            *words,
            "training.per_device_train_batch_size=4",
            f"training.output_dir={alone}",
            "training.use_cpu=1",
        )
        assert logged(tmp_path / name) == pytest.approx(logged(alone), abs=1e-4)
        saved = [AutoModelForCausalLM.from_pretrained(folder).lm_head.weight for folder in (tmp_path / name, alone)]
        assert distance(*saved) < 1e-4

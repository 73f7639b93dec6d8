"""The architecture page's task, added as that page says."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from snugpack.tasks import TASKS
from tests.oracle import distance, episodes, random_rows, stock_logprobs, tiny_model
from tests.words import figures, logged, write_rows

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.mark.parametrize("rows", [random_rows(8), episodes()], ids=["mixed", "a kept prompt"])
def test_one_file_and_one_line_make_a_task_that_plans_trains_exactly_and_evaluates(rows, tmp_path, monkeypatch):
    section = PAGE.read_text("utf-8").partition("## Adding a task")[2]
    (tmp_path / "focal.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    name, kind = re.search(r'`"(\w+)": "snugpack.tasks.(\S+)"`', section).groups()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(TASKS, name, kind)
    monkeypatch.chdir(tmp_path)

    model = tiny_model()
    model.save_pretrained("base")
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    logprobs = torch.cat([stock_logprobs(model, row) for row in rows])
    loss = -((1 - logprobs.exp()) ** 2 * logprobs).mean()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    words = ["task=focal", "model.name=base", f"data.train={write_rows(Path('rows.jsonl'), rows)}", "packing.budget=80"]
    options = ["max_steps=1", "optim=sgd", "learning_rate=1", "max_grad_norm=0", "output_dir=out", "use_cpu=true"]
    words += [f"training.{option}" for option in options]
    assert figures("plan", *words)["samples"] == 8
    assert figures("train", *words)["layout"] == "forest"
    assert logged(Path("out")) == pytest.approx([loss.item()], rel=1e-5)
    end = torch.nn.utils.parameters_to_vector(AutoModelForCausalLM.from_pretrained("out").parameters())
    assert distance(start - end, gradient) < 1e-4
    assert figures("eval", "out/recipe.yaml")["samples"] == 8

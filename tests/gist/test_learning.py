from itertools import permutations

import pytest
import torch

from snugpack import Packing
from snugpack.gist.data.documentation import Documentation, Slot, write_answer
from snugpack.gist.data.records import read_record
from snugpack.gist.inference.decoding import Decoder
from snugpack.gist.inference.scores import judge, summarise
from snugpack.gist.training import GistLoss, TokenizedCases
from snugpack.plan.planner import Step
from snugpack.runner import Runner, TokenPlanner
from tests.gist.kit import make_formatter, make_model
from tests.gist.test_decoding import requests_for
from tests.gist.test_samples import ROOMY


def every_shuffle():
    """Each colour under each id equally often, so that without the documentation one answer in three is right."""
    for colours in permutations(["red", "green", "blue"]):
        slot = Slot("s0", "Colour", tuple((f"s0.{m}", colour) for m, colour in enumerate(colours)))
        instruction = Documentation("Paint", (slot,)).as_json("")
        for name, colour in slot.values:
            yield read_record(
                {"instruction": instruction, "input": colour, "output": write_answer({"s0": name})}, "", 1
            )


@pytest.mark.parametrize(("mode", "accuracy"), [("hd", 1), ("blind", 1 / 3)])
def test_hd_learns_to_pick_the_right_value_and_blind_stays_at_chance(mode, accuracy):
    cases, formatter = list(every_shuffle()), make_formatter(mode)
    model = make_model(len(formatter.tokenizer))
    planner = TokenPlanner(GistLoss(formatter), Packing())
    planner.fit(model)
    (one_pass,) = planner.plan(Step(samples=list(TokenizedCases(cases, formatter, ROOMY)), budget=2048)).passes
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(200):
        Runner(model, planner).run([one_pass], "step")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    decoder = Decoder(model, formatter, 512)
    answers = decoder.write(requests_for(decoder, cases), 20)
    scores = summarise(
        [judge(case, formatter.spelling.text(answer)) for case, answer in zip(cases, answers, strict=True)]
    )
    assert (scores["joint_goal_accuracy"], scores["parse_failures"]) == (accuracy, 0)

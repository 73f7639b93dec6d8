import pytest
import torch

from snugpack import Packing, SnugpackError
from snugpack.gist.samples import GistObjective, Limit, Rows, find_limit
from snugpack.objectives.protocol import Step
from snugpack.settings.data import Data
from tests.gist.kit import CASES, MODES, make_layout, make_model, masked_logits, table_mask

ROOMY = Limit(512, "512")


def backward(objective, model, rows, budget=2048):
    passes = objective.plan(Step(samples=list(rows), budget=budget)).passes
    total = 0.0
    for one in passes:
        with objective.attached(model):
            loss = objective.run(model, one).loss
            loss.backward()
        total += loss.item()
    return total, passes


def one_at_a_time(model, layout, reconstruct):
    """The stock model under the table's mask: the mean over a sample's tokens, then over samples."""
    total = 0.0
    for case in CASES:
        start = layout.prefixes([case.documentation])[0].tokens.tolist()
        parts = [(layout.dialogues([case.dialogue])[0].tolist(), case.answer)]
        parts += [([layout.scheme.separator], case.documentation.as_line())] * reconstruct
        losses = []
        for given, text in parts:
            tokens, first = [*start, *given, *layout.encode([text])[0].tolist(), layout.end], len(start) + len(given)
            logits = masked_logits(model, tokens, table_mask(layout, case.documentation, tokens, first))
            losses.append(-logits[first - 1 : -1].log_softmax(-1).gather(1, torch.tensor(tokens[first:])[:, None]))
        total += torch.cat(losses).mean() / len(CASES)
    total.backward()
    return total.item()


def gradient(model):
    flat = torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("reconstruct", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_packed_loss_and_gradients_equal_those_of_one_sample_at_a_time(mode, reconstruct, device):
    layout = make_layout(mode)
    model = make_model(len(layout.tokenizer))
    expected, wanted = one_at_a_time(model, layout, reconstruct), gradient(model)
    rows = Rows(CASES, layout, ROOMY, rewrite=bool(reconstruct))
    for packing, budget in ("tree", 2048), ("tree", 200), ("flat", 2048), ("off", 2048):
        objective = GistObjective(Packing(mode=packing), layout, reconstruct=reconstruct)
        objective.prepare(model.to(device))
        loss, passes = backward(objective, model, rows, budget)
        assert loss == pytest.approx(expected, abs=1e-4)
        assert (gradient(model) - wanted).norm() < 1e-4 * wanted.norm()
        assert (len(passes) == 1) == (packing != "off" and budget == 2048)


def test_samples_with_one_documentation_share_its_reconstruction():
    layout = make_layout("hd")
    rows = Rows(CASES[:2], layout, ROOMY, rewrite=True)
    plain, rewriting = (
        GistObjective(Packing(), layout, reconstruct=chance).plan(Step(samples=list(rows), budget=2048)).computed
        for chance in (0, 1)
    )
    assert rewriting - plain == len(rows[0].rewrite)  # once, with the separator in place of the end token


def test_the_reconstruction_draw_depends_on_seed_epoch_and_uid_alone():
    layout = make_layout("slots")
    rows = list(Rows(CASES, layout, ROOMY, rewrite=True))

    def draws(rows, seed=0, training=True):
        objective = GistObjective(Packing(), layout, reconstruct=0.25, seed=seed)
        return torch.tensor(
            [[len(s) - 1 for s in objective.samples(rows, epoch=e, training=training)] for e in range(100)]
        )

    drawn = draws(rows)
    assert 70 < drawn.sum() < 130 and drawn.any(0).all() and not torch.equal(drawn[:, 0], drawn[:, 1])
    assert torch.equal(draws(rows[::-1]), drawn.flip(1)) and not torch.equal(draws(rows, seed=1), drawn)
    assert not draws(rows, training=False).any()


def test_grouped_steps_keep_a_documentation_together_and_are_the_same_in_every_mode():
    layouts = [make_layout(mode) for mode in ("off", "hd")]
    off, hd = (GistObjective(Packing(order="grouped"), one).schedule(Rows(CASES, one, ROOMY), 4, 0) for one in layouts)
    assert all(off(epoch) == hd(epoch) and hd(epoch)[0].index(2) in (0, 3) for epoch in range(8))


def test_a_long_sample_loses_only_the_start_of_its_dialogue_and_only_when_asked(caplog):
    layout = make_layout("hd")
    whole = Rows(CASES, layout, ROOMY)
    limit = Limit(whole[1].length - 3, "the limit")
    with pytest.raises(SnugpackError, match=r"row 2: \d+ tokens, over the limit"):
        Rows(CASES, layout, limit)
    cut = Rows(CASES, layout, limit, "truncate")[1]
    assert (cut.dialogue.tolist(), cut.length) == (whole[1].dialogue[3:].tolist(), limit.tokens)
    assert [row.uid for row in Rows(CASES, layout, limit, "drop")] == ["1:0", "1:2", "1:3"]
    assert "beginning from 1 of 4" in caplog.text and "Dropped 1 of 4" in caplog.text
    with pytest.raises(SnugpackError, match=r"documentation alone .* is never cut"):
        Rows(CASES, layout, Limit(len(cut.prefix.tokens), "the limit"), "truncate")


@pytest.mark.parametrize(
    ("kind", "most", "tokens"), [("mistral", None, 64), ("mistral", 100, 64), ("mistral", 50, 50), ("qwen3", None, 512)]
)
def test_a_sliding_window_that_is_in_use_limits_the_length(kind, most, tokens):
    assert find_limit(make_model(8, kind, sliding_window=64).config, Data(max_length=most)).tokens == tokens


def test_a_model_whose_attention_cannot_be_masked_is_refused():
    layout = make_layout("hd")
    with pytest.raises(SnugpackError, match="has to mask attention, and MambaForCausalLM"):
        GistObjective(Packing(), layout).prepare(make_model(len(layout.tokenizer), "mamba"))

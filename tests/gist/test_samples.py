import pytest
import torch

from snugpack import Packing, SnugpackError
from snugpack.gist.training import GistLoss, Limit, TokenizedCases, find_limit
from snugpack.plan.planner import Step
from snugpack.runner import Runner, TokenPlanner
from snugpack.settings.data import Data
from tests.gist.kit import CASES, MODES, make_formatter, make_model, masked_logits, table_mask

ROOMY = Limit(512, "512")


def planner_of(packing, formatter, **options):
    return TokenPlanner(GistLoss(formatter, **options), packing)


def backward(planner, model, rows, budget=2048):
    passes = planner.plan(Step(samples=list(rows), budget=budget)).passes
    return Runner(model, planner).run(passes, "step").loss.item(), passes


def one_at_a_time(model, formatter, reconstruct):
    """The stock model under the table's mask: the mean over a sample's tokens, then over samples."""
    total = 0.0
    for case in CASES:
        start = formatter.prefixes([case.tool.documentation])[0].tokens.tolist()
        parts = [(formatter.dialogues([case.dialogue])[0].tolist(), case.answer)]
        parts += [([formatter.scheme.separator], case.tool.documentation.as_line())] * reconstruct
        losses = []
        for given, text in parts:
            tokens, first = (
                [*start, *given, *formatter.encode([text])[0].tolist(), formatter.end],
                len(start) + len(given),
            )
            logits = masked_logits(model, tokens, table_mask(formatter, case.tool.documentation, tokens, first))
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
    formatter = make_formatter(mode)
    model = make_model(len(formatter.tokenizer))
    expected, wanted = one_at_a_time(model, formatter, reconstruct), gradient(model)
    rows = TokenizedCases(CASES, formatter, ROOMY, rewrite=bool(reconstruct))
    for packing, budget in ("tree", 2048), ("tree", 200), ("flat", 2048), ("off", 2048):
        planner = planner_of(Packing(mode=packing), formatter, reconstruct=reconstruct)
        planner.fit(model.to(device))
        loss, passes = backward(planner, model, rows, budget)
        assert loss == pytest.approx(expected, abs=1e-4)
        assert (gradient(model) - wanted).norm() < 1e-4 * wanted.norm()
        assert (len(passes) == 1) == (packing != "off" and budget == 2048)


def test_samples_with_one_documentation_share_its_reconstruction():
    formatter = make_formatter("hd")
    rows = TokenizedCases(CASES[:2], formatter, ROOMY, rewrite=True)
    plain, rewriting = (
        planner_of(Packing(), formatter, reconstruct=chance).plan(Step(samples=list(rows), budget=2048)).computed
        for chance in (0, 1)
    )
    assert rewriting - plain == len(rows[0].rewrite[1])  # once, with the separator in place of the end token


def test_the_reconstruction_draw_depends_on_seed_epoch_and_uid_alone():
    formatter = make_formatter("slots")
    rows = list(TokenizedCases(CASES, formatter, ROOMY, rewrite=True))

    def draws(rows, seed=0, training=True):
        planner = planner_of(Packing(), formatter, reconstruct=0.25, seed=seed)
        return torch.tensor(
            [[len(s.paths) - 1 for s in planner.loss.samples(rows, epoch=e, training=training)] for e in range(100)]
        )

    drawn = draws(rows)
    assert 70 < drawn.sum() < 130 and drawn.any(0).all() and not torch.equal(drawn[:, 0], drawn[:, 1])
    assert torch.equal(draws(rows[::-1]), drawn.flip(1)) and not torch.equal(draws(rows, seed=1), drawn)
    assert not draws(rows, training=False).any()


def test_grouped_steps_keep_a_documentation_together_and_are_the_same_in_every_mode():
    formatters = [make_formatter(mode) for mode in ("off", "hd")]
    off, hd = (
        planner_of(Packing(order="grouped"), one).schedule(TokenizedCases(CASES, one, ROOMY), 4, 0)
        for one in formatters
    )
    assert all(off(epoch) == hd(epoch) and hd(epoch)[0].index(2) in (0, 3) for epoch in range(8))


def test_a_long_sample_loses_only_the_start_of_its_dialogue_and_only_when_asked(caplog):
    formatter = make_formatter("hd")
    whole = TokenizedCases(CASES, formatter, ROOMY)
    limit = Limit(len(whole[1]) - 3, "the limit")
    with pytest.raises(SnugpackError, match=r"row 2: \d+ tokens, over the limit"):
        TokenizedCases(CASES, formatter, limit)
    cut = TokenizedCases(CASES, formatter, limit, "truncate")[1]
    assert (cut.dialogue.tolist(), len(cut)) == (whole[1].dialogue[3:].tolist(), limit.tokens)
    assert [row.uid for row in TokenizedCases(CASES, formatter, limit, "drop")] == ["1:0", "1:2", "1:3"]
    assert "beginning from 1 of 4" in caplog.text and "Dropped 1 of 4" in caplog.text
    with pytest.raises(SnugpackError, match=r"documentation alone .* is never cut"):
        TokenizedCases(CASES, formatter, Limit(len(cut.prefix.tokens), "the limit"), "truncate")


@pytest.mark.parametrize(
    ("kind", "most", "tokens"), [("mistral", None, 64), ("mistral", 100, 64), ("mistral", 50, 50), ("qwen3", None, 512)]
)
def test_a_sliding_window_that_is_in_use_limits_the_length(kind, most, tokens):
    assert find_limit(make_model(8, kind, sliding_window=64).config, Data(max_length=most)).tokens == tokens


def test_a_model_whose_attention_cannot_be_masked_is_refused():
    formatter = make_formatter("hd")
    with pytest.raises(SnugpackError, match="has to mask attention, and MambaForCausalLM"):
        planner_of(Packing(), formatter).fit(make_model(len(formatter.tokenizer), "mamba"))

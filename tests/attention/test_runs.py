"""Every kernel against one dense mask over the whole pass, in float64."""

from contextlib import nullcontext, suppress
from itertools import pairwise, product

import numpy as np
import pytest
import torch

from snugpack.attention import dense, varlen
from snugpack.attention.kernels import Efficient, Flash, Flash3, Flash4, card_kernels
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.plan.batches import build_forest
from snugpack.plan.sample import TokenPath, View
from tests.cuda.cards import on_cards
from tests.cuda.stand_ins import NEWER, OPERATORS
from tests.oracle import awkward_rows, distance

RULES = {
    "causal": Rule(),
    "window": Rule(window=6),
    "chunk": Rule(chunk=8),
    "both ways": Rule(causal=False),
    "both ways, window": Rule(causal=False, window=5),
}


def forest_for(rule, shape):
    views = (View(8, np.arange(1, 5)), View(15, np.arange(3, 12))) if shape == "gaps" and rule.causal else ()
    paths = [TokenPath.causal(row["input_ids"], None, views) for row in awkward_rows()]
    return build_forest(paths, share=shape != "flat" and rule.causal)


def naive(q, k, v, allowed, scale, sinks=None, softcap=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)).exp() * allowed
    total = scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", scores / total, v)


def whole_mask(forest, rule):
    allowed = np.zeros((len(forest.tokens),) * 2, dtype=bool)
    for (start, end), sees in zip(pairwise(forest.offsets), forest.sees, strict=True):
        allowed[start:end, [*sees, *range(start, end)]] = True
    query, key = forest.positions[:, None], forest.positions[None]
    allowed &= (key <= query) | (not rule.causal)
    allowed &= abs(query - key) < (rule.window or 1000)
    return torch.tensor(allowed & (query // (rule.chunk or 1000) == key // (rule.chunk or 1000)))


def errors(rule, shape, *, kernels=(), device="cpu", dtype=torch.float32, sinks=False, softcap=None):
    forest = forest_for(rule, shape)
    torch.manual_seed(0)
    exact = [torch.randn(len(forest.tokens), heads, 16).to(dtype).double().requires_grad_() for heads in (4, 2, 2)]
    exact += [torch.randn(4).double().requires_grad_()] * sinks
    ours = [x.detach().to(device, dtype).requires_grad_() for x in exact]
    expected = naive(*exact[:3], whole_mask(forest, rule), 0.3, exact[3] if sinks else None, softcap)
    runs = Runs(forest, causal=rule.causal, varlen=kernels)
    actual = runs.attend(*ours[:3], ours[3] if sinks else None, Scoring(rule, 0.3, softcap=softcap))
    grad = torch.randn_like(expected)
    expected.backward(grad)
    actual.backward(grad.to(actual))
    pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]
    return max(distance(a.detach().cpu().double(), b.detach()) for a, b in pairs)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["flat", "tree", "gaps"])
@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"softcap": 1.5}], ids=str)
@pytest.mark.parametrize("block", [5, 192])
def test_batched_runs_equal_the_dense_mask(rule, shape, options, block, monkeypatch):
    monkeypatch.setattr(dense, "_QUERIES", block)
    monkeypatch.setattr(dense, "_CELLS", block * 100)
    assert errors(RULES[rule], shape, **options) < 1e-5


@pytest.mark.parametrize("options", [{}, {"sinks": True}], ids=str)
@pytest.mark.parametrize("amx", [False, True])
def test_16_bits_on_a_cpu_equal_the_dense_mask(amx, options, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert errors(Rule(), "gaps", dtype=torch.bfloat16, **options) < 2e-2


KERNELS = {"flash": Flash(), "efficient": Efficient(bfloat16=False)}


@pytest.fixture
def calls(monkeypatch):
    """The stand-ins for CUDA's kernels, on the CPU. Each call is also put to the real operator's schema and shapes."""
    made = []

    def plug_in(name, stand_in):
        real = getattr(torch.ops.aten, name)

        def call(*args, **options):
            results = stand_in(*args, **options)
            # This one's shape function lacks an argument. Its schema is checked first, and would raise RuntimeError.
            with suppress(TypeError) if name == "_efficient_attention_backward" else nullcontext():
                shapes = real(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **options)
                assert [x.shape for x in results[:3]] == [x.shape for x in shapes[:3]]
            made.append(name)
            return results

        monkeypatch.setattr(torch.ops.aten, name, call)

    for name, stand_in in OPERATORS.items():
        plug_in(name, stand_in)
    return made


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["flat", "tree", "gaps"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("least_rows", [0, 2048])
def test_variable_length_calls_equal_the_dense_mask(calls, monkeypatch, rule, shape, kernel, least_rows):
    """Backward runs no forward again."""
    monkeypatch.setattr(varlen, "TILE", 8)
    monkeypatch.setattr(varlen, "ROWS_PER_TOKEN", 0.5)
    monkeypatch.setattr(varlen, "_LEAST_ROWS", least_rows)
    assert errors(RULES[rule], shape, kernels=(KERNELS[kernel],), dtype=torch.float16) < 2e-3
    by_batches = rule == "chunk" or ("window" in rule and kernel != "flash") or (rule, shape) == ("window", "gaps")
    count = 0 if by_batches else 1 if least_rows else max(2, len(calls) // 2)
    assert calls == [f"_{kernel}_attention_{half}" for half in ("forward", "backward") for _ in range(count)]


@pytest.mark.parametrize("share", [False, True])
def test_short_runs_beside_a_long_one_keep_no_log_sum_exp_of_its_length(calls, share):
    lengths = [3] * 64 + [512] + [3] * 64
    forest = build_forest([TokenPath.causal([0] + [n + 1] * size) for n, size in enumerate(lengths)], share=share)
    q, k, v = (torch.randn(len(forest.tokens), 1, 8, requires_grad=True) for _ in range(3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        Runs(forest, causal=True, varlen=(KERNELS["efficient"],)).attend(q, k, v, None, Scoring(Rule(), 0.3))
    assert sum(kept) - 4 * q.numel() < 2 * len(forest.tokens) + 32 * len(lengths) and len(calls) < 8


@pytest.mark.parametrize("seed", range(20))
def test_calls_are_bounded_and_their_padding_is_less_than_their_runs(seed):
    rng = np.random.default_rng(seed)
    rows = (128 * 2 ** rng.uniform(0, 6, rng.integers(1, 200))).astype(int).tolist()
    keys, limit = rng.integers(1, 9000, len(rows)).tolist(), int(rng.integers(9000, 70000))
    groups = varlen._groups(rows, keys, limit)
    assert sorted(run for group in groups for run in group) == list(range(len(rows)))
    padded = [len(group) * max(rows[run] for run in group) for group in groups]
    assert max(*padded, *(sum(keys[run] for run in group) for group in groups)) <= limit
    assert sum(padded) <= max(limit, 2 * sum(rows))


@pytest.mark.cuda(brief=45)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("card", "case"), on_cards(product(["flat", "tree", "gaps"], RULES)), indirect=["card"])
def test_cuda_kernels_equal_the_dense_mask(card, case, dtype):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    kernels = card_kernels(torch.device("cuda", 0))
    for first in range(len(kernels) + 1):
        assert errors(RULES[case[1]], case[0], kernels=kernels[first:], device="cuda", dtype=dtype) < tolerance


@pytest.mark.parametrize("where", ["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_dropout_draws_the_same_in_forward_and_backward(where, request):
    """The output is linear in the values, so with one set of draws its sum is the values times their gradient."""
    forest, device, kernels = forest_for(Rule(), "tree"), "cuda" if where == "cuda" else "cpu", ()
    if where == "stand-in":
        kernels, _ = (Flash(),), request.getfixturevalue("calls")
    elif where == "cuda":
        kernels = card_kernels(torch.device("cuda", 0))
    q, k, v = (torch.randn(len(forest.tokens), 2, 8, device=device).half().requires_grad_() for _ in range(3))
    runs, scoring = Runs(forest, causal=True, varlen=kernels), Scoring(Rule(), 0.3, dropout=0.5)
    out = runs.attend(q, k, v, None, scoring)
    out.backward(out.detach())
    assert (v.grad.float() * v.float()).sum().item() == pytest.approx(out.float().square().sum().item(), rel=5e-3)
    assert not torch.equal(out, runs.attend(q, k, v, None, scoring))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gathered_keys_are_not_kept_for_backward(dtype):
    forest = build_forest([TokenPath.causal([*range(300), 1000 + n]) for n in range(64)])
    q, k, v = (torch.randn(len(forest.tokens), 2, 16, dtype=dtype, requires_grad=True) for _ in range(3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        Runs(forest, causal=True).attend(q, k, v, None, Scoring(Rule(), 0.3))
    assert sum(kept) < 4.2 * q.nbytes


@pytest.mark.parametrize("rule", ["causal", "window", "both ways, window"])
@pytest.mark.parametrize("shape", ["flat", "tree"])
@pytest.mark.parametrize(
    ("version", "options"),
    [(2, {"sinks": True}), (3, {}), (3, {"softcap": 1.5}), (3, {"sinks": True}), (4, {"sinks": True, "softcap": 1.5})],
    ids=str,
)
def test_flash_kernels_serve_sinks_and_the_newer_ones_soft_caps(calls, monkeypatch, rule, shape, version, options):
    monkeypatch.setattr(varlen, "ROWS_PER_TOKEN", 0.5)
    monkeypatch.setattr(varlen, "_LEAST_ROWS", 0 if shape == "tree" else 2048)
    monkeypatch.setattr(Runs, "_dense_method", None)
    kernel = {2: Flash(), 3: Flash3(NEWER[3]), 4: Flash4(NEWER[4])}[version]
    assert errors(RULES[rule], shape, kernels=(kernel,), dtype=torch.float16, **options) < 3e-3


@pytest.mark.cuda(brief=4)
@pytest.mark.parametrize("options", [{"sinks": True}, {"softcap": 1.5}], ids=str)
@pytest.mark.parametrize("rule", ["causal", "window"])
def test_cuda_kernels_equal_the_dense_mask_with_sinks_and_soft_caps(rule, options):
    kernels = card_kernels(torch.device("cuda", 0), softcap=True)
    for first in range(len(kernels)):
        assert (
            errors(RULES[rule], "tree", kernels=kernels[first:], device="cuda", dtype=torch.float16, **options) < 4e-3
        )

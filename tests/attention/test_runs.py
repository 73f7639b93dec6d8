"""Every kernel against one dense mask over the whole pass, in float64."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from snugpack.attention import dense, varlen
from snugpack.attention.rule import Rule, Scoring
from snugpack.attention.runs import Runs
from snugpack.plan.batches import build_forest
from snugpack.plan.sample import TokenPath, View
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


def errors(rule, shape, *, use_varlen=False, device="cpu", dtype=torch.float32, sinks=False, softcap=None):
    forest = forest_for(rule, shape)
    torch.manual_seed(0)
    exact = [torch.randn(len(forest.tokens), heads, 16).to(dtype).double().requires_grad_() for heads in (4, 2, 2)]
    exact += [torch.randn(4).double().requires_grad_()] * sinks
    ours = [x.detach().to(device, dtype).requires_grad_() for x in exact]
    expected = naive(*exact[:3], whole_mask(forest, rule), 0.3, exact[3] if sinks else None, softcap)
    runs = Runs(forest, causal=rule.causal, varlen=use_varlen)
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


@pytest.fixture
def simulated_card(monkeypatch):
    """CUDA's two kernels as their documentation describes them. Each call is also put to the real operator's schema."""
    calls = []

    def kernel(q, k, v, query_offsets, key_offsets, most_queries, most_keys, scale, causal, left=None, right=None):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert (most_queries, most_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
        allowed = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (q0, q1), (k0, k1) in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
            back = (torch.arange(q1 - q0) + (k1 - k0) - (q1 - q0))[:, None] - torch.arange(k1 - k0)
            allowed[q0:q1, k0:k1] = (back >= (0 if causal else -(right or 1000))) & (back <= (left or 1000))
        return naive(q.double(), k.double(), v.double(), allowed, scale).to(q.dtype)

    def checked(name, simulate):
        real = getattr(torch.ops.aten, name)

        def call(*args, **options):
            real(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **options)
            calls.append(name)
            return (simulate(*args, **options),)

        monkeypatch.setattr(torch.ops.aten, name, call)

    def flash(q, k, v, *rest, scale, window_size_left=None, window_size_right=None):
        return kernel(q, k, v, *rest[:4], scale, rest[5], window_size_left, window_size_right)

    def efficient(q, k, v, bias, *rest, scale):
        assert q.shape[2] == k.shape[2]
        return kernel(q[0], k[0], v[0], *rest[:4], scale, {0: False, 2: True}[rest[5]])[None]

    checked("_flash_attention_forward", flash)
    checked("_efficient_attention_forward", efficient)
    monkeypatch.setattr(varlen, "_KEYS_PER_TOKEN", 1)
    return calls


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["flat", "tree", "gaps"])
@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_variable_length_calls_equal_the_dense_mask(simulated_card, monkeypatch, rule, shape, capability):
    monkeypatch.setattr(varlen, "_capability", lambda device: capability)
    assert errors(RULES[rule], shape, use_varlen=True, dtype=torch.float16) < 2e-3
    flash = capability >= (8, 0)
    by_batches = rule == "chunk" or ("window" in rule and not flash) or (rule, shape) == ("window", "gaps")
    assert set(simulated_card) == (set() if by_batches else {f"_{'flash' if flash else 'efficient'}_attention_forward"})


@pytest.mark.cuda
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["flat", "tree", "gaps"])
@pytest.mark.parametrize("use_varlen", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_cuda_kernels_equal_the_dense_mask(rule, shape, use_varlen, dtype, tolerance):
    assert errors(RULES[rule], shape, use_varlen=use_varlen, device="cuda", dtype=dtype) < tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_dropout_draws_the_same_in_forward_and_backward(device):
    """The output is linear in the values, so with one set of draws its sum is the values times their gradient."""
    forest = forest_for(Rule(), "tree")
    q, k, v = (torch.randn(len(forest.tokens), 2, 8, device=device).half().requires_grad_() for _ in range(3))
    runs, scoring = Runs(forest, causal=True, varlen=device == "cuda"), Scoring(Rule(), 0.3, dropout=0.5)
    out = runs.attend(q, k, v, None, scoring)
    out.backward(out.detach())
    assert (v.grad.float() * v.float()).sum().item() == pytest.approx(out.float().square().sum().item(), rel=5e-3)
    assert not torch.equal(out, runs.attend(q, k, v, None, scoring))


def test_gathered_keys_are_not_kept_for_backward():
    forest = build_forest([TokenPath.causal([*range(300), 1000 + n]) for n in range(64)])
    q, k, v = (torch.randn(len(forest.tokens), 2, 16, requires_grad=True) for _ in range(3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        Runs(forest, causal=True, varlen=False).attend(q, k, v, None, Scoring(Rule(), 0.3))
    assert sum(kept) < 4.2 * q.numel()

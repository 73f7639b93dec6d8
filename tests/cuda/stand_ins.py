"""CUDA's attention kernels in plain PyTorch, with the arguments and result shapes of the real operators.

As in those, backward finds the attention weights from the log-sum-exp, and draws dropout from the returned state.
"""

from itertools import pairwise

import torch

from snugpack.private.flash import Functions


def _runs(q, k, v, query_offsets, key_offsets, most_queries, most_keys, scale, causal, left=None, right=None, cap=0):
    """Each run's span of queries and of keys, and its ``[heads, queries, keys]`` scores."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    queries, keys = ([slice(*span) for span in pairwise(offsets.tolist())] for offsets in (query_offsets, key_offsets))
    assert (queries[-1].stop, keys[-1].stop) == (len(q), len(k))
    assert [most_queries, most_keys] == [max(span.stop - span.start for span in spans) for spans in (queries, keys)]
    q, k = q.float(), _spread(k, q)
    for own, seen in zip(queries, keys, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[own], k[seen]) * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        _, rows, columns = scores.shape
        back = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
        hidden = (back < (0 if causal else -columns if right is None else -right)) | (back > (left or columns))
        yield own, seen, scores.masked_fill(hidden, -torch.inf)


def _spread(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _dropout(shape, rate, generator):
    return (torch.rand(shape, generator=generator) >= rate) / (1 - rate) if rate else 1


def _forward(q, k, v, rule, rate=0.0, seed=0):
    out, sums, values, generator = torch.empty_like(q), [], _spread(v, q), torch.Generator().manual_seed(seed)
    for own, seen, scores in _runs(q, k, v, *rule):
        weights = scores.softmax(-1) * _dropout(scores.shape, rate, generator)
        out[own] = torch.einsum("hqk,khd->qhd", weights, values[seen])
        sums.append(scores.logsumexp(-1))
    return out, sums


def _backward(grad, q, k, v, out, sums, rule, rate=0.0, seed=0):
    assert grad.dtype == out.dtype == q.dtype and out.is_contiguous()
    grad, keys, values, generator = grad.float(), _spread(k, q), _spread(v, q), torch.Generator().manual_seed(seed)
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.empty_like(keys), torch.empty_like(values)
    for (own, seen, scores), log_sum in zip(_runs(q, k, v, *rule), sums, strict=True):
        weights = (scores - log_sum[:, : scores.shape[1], None]).exp()
        kept, mean = _dropout(scores.shape, rate, generator), (grad[own] * out[own]).sum(-1).T[..., None]
        slopes = weights * (torch.einsum("qhd,khd->hqk", grad[own], values[seen]) * kept - mean) * rule[4]
        if len(rule) > 8 and rule[8]:
            slopes = slopes * (1 - (scores.nan_to_num(neginf=0) / rule[8]) ** 2)
        grad_q[own] = torch.einsum("hqk,khd->qhd", slopes, keys[seen])
        grad_k[seen] = torch.einsum("hqk,qhd->khd", slopes, q[own].float())
        grad_v[seen] = torch.einsum("hqk,qhd->khd", weights * kept, grad[own])
    return grad_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype) for x in (grad_k, grad_v))


def flash_forward(q, k, v, *rest, scale, window_size_left=None, window_size_right=None):
    *sizes, rate, causal, _ = rest
    assert q.dtype.itemsize == 2
    state = torch.randint(1 << 30, (2,)) if rate else torch.zeros(2, dtype=torch.int64)
    out, sums = _forward(q, k, v, (*sizes, scale, causal, window_size_left, window_size_right), rate, int(state[0]))
    return out, torch.cat(sums, dim=1), state, torch.zeros(()), torch.zeros(0)


def flash_backward(grad, q, k, v, out, log_sum, *rest, scale, window_size_left=None, window_size_right=None):
    *sizes, rate, causal, state, _ = rest
    rule = (*sizes, scale, causal, window_size_left, window_size_right)
    return _backward(grad, q, k, v, out, log_sum.split(sizes[0].diff().tolist(), dim=1), rule, rate, int(state[0]))


def efficient_forward(q, k, v, bias, *rest, scale):
    *sizes, rate, mask_type, wants_sums = rest
    assert q.shape[2] == k.shape[2] and bias is None and not rate and wants_sums
    out, sums = _forward(q[0], k[0], v[0], (*sizes, scale, {0: False, 2: True}[mask_type]))
    log_sum = torch.full((len(sums), q.shape[2], -(-sizes[2] // 32) * 32), torch.inf)
    for into, own in zip(log_sum, sums, strict=True):
        into[:, : own.shape[1]] = own
    return out[None], log_sum, torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64), *sizes[2:]


def efficient_backward(grad, q, k, v, bias, out, *rest, scale):
    *sizes, log_sum, rate, _, _, mask_type, bias_needs_grad = rest
    assert q.shape[2] == k.shape[2] and bias is None and not rate and not bias_needs_grad
    rule = (*sizes, scale, {0: False, 2: True}[mask_type])
    return *(x[None] for x in _backward(grad[0], q[0], k[0], v[0], out[0], log_sum, rule)), None


OPERATORS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
}


def _newer_rule(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **options):
    assert q.dtype.itemsize == 2 and options.keys() <= {"window_size_left", "window_size_right", "softcap"}
    limits = options.get("window_size_left"), options.get("window_size_right"), options.get("softcap")
    return cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, *limits


def _on_the_host(function):
    """A pretend card computes stand-ins only as operators."""

    def call(*tensors, **options):
        device = tensors[0].device
        options = {name: one.cpu() if isinstance(one, torch.Tensor) else one for name, one in options.items()}
        return [one.to(device) for one in function(*(one.cpu() for one in tensors), **options)]

    return call


@_on_the_host
def flash4_forward(q, k, v, *, return_lse, **options):
    out, sums = _forward(q, k, v, _newer_rule(q, **options))
    return out, torch.cat(sums, dim=1)


@_on_the_host
def flash4_backward(q, k, v, out, grad, log_sum, *, deterministic, **options):
    sums = log_sum.split(options["cu_seqlens_q"].diff().tolist(), dim=1)
    return _backward(grad, q, k, v, out, sums, _newer_rule(q, **options))


def flash3_forward(q, k, v, *, is_causal, num_splits, **options):
    return *flash4_forward(q, k, v, return_lse=True, causal=is_causal, **options), None, None


def flash3_backward(grad, q, k, v, out, log_sum, *into, is_causal, **options):
    for place, result in zip(
        into, flash4_backward(q, k, v, out, grad, log_sum, causal=is_causal, **options), strict=True
    ):
        place.copy_(result)


NEWER = {3: Functions(flash3_forward, flash3_backward), 4: Functions(flash4_forward, flash4_backward)}

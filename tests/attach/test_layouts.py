"""Architectures that once fell back or went wrong, built small, and what decides their layout."""

import pytest
import torch

import snugpack
from benchmarks import census
from snugpack import SnugpackError
from snugpack.probe import probe
from tests.oracle import distance, random_rows, stock_step, take_gradient, tiny_model


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, "forest") for kind in ("gemma4_text", "gemma4_unified", "mistral3", "qwen2_moe", "nemotron")),
        ("qwen3_5_text", "forest"),
        *((kind, "rows") for kind in ("qwen4_text", "deepseek_v4", "git")),
        *((kind, "single") for kind in ("cpmant", "prophetnet", "paligemma")),
    ],
)
def test_the_census_finds_an_exact_layout(kind, layout):
    entry = census.examine(kind)
    assert entry.verdict == layout and ("stock path" in entry.note) == (layout == "single"), entry.note
    assert (entry.saved > 0.25) == (layout != "single")


def test_a_module_that_mixes_tokens_far_below_rounding_is_not_taken_to_be_token_wise():
    model = tiny_model("lfm2")
    leaky, sound = (layer.feed_forward for layer in model.model.layers)
    leaky.w2.register_forward_hook(lambda module, args, out: out + 1e-20 * out.cumsum(1))
    tokenwise = probe(model).layout.tokenwise
    assert sound in tokenwise and leaky not in tokenwise and leaky.w1 in tokenwise


@pytest.mark.parametrize("types", [lambda n: 0, lambda n: int(n > 6)], ids=["zeros", "segments"])
def test_token_types_are_passed_on_where_they_change_the_output(types):
    model = tiny_model("gpt2")
    rows = [{**row, "token_type_ids": [types(n) for n in range(len(row["labels"]))]} for row in random_rows(6)]
    counts = [sum(label >= 0 for label in row["labels"]) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        (model(**{name: torch.tensor([values]) for name, values in row.items()}).loss * count / sum(counts)).backward()
    expected = take_gradient(model)
    snugpack.backward(model, rows)
    assert distance(take_gradient(model), expected) < 1e-4


@pytest.mark.parametrize(("kind", "name"), [("gemma3", "token_type_ids"), ("gemma4_unified", "mm_token_type_ids")])
def test_a_multimodal_model_takes_token_types_that_mark_no_picture(kind, name):
    model, rows = census.build(kind), random_rows(6)
    _, expected = stock_step(model, rows)
    snugpack.backward(model, [{**row, name: [0] * len(row["labels"])} for row in rows])
    assert distance(take_gradient(model), expected) < 1e-4
    with pytest.raises(SnugpackError, match=name):
        snugpack.backward(model, [{**row, name: [1] * len(row["labels"])} for row in rows])

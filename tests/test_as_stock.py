"""Scripts that a faster trainer could get wrong without anyone noticing. Each has to give the stock result."""

import copy
import ctypes
import os
import sys

import datasets
import pytest
import torch
import trl
from torch import nn
from transformers import TrainerCallback

import snugpack
import snugpack.trl
from snugpack import Packing
from tests.oracle import distance, random_rows, stock_logprobs, stock_step, take_gradient, tiny_model
from tests.trainer.runs import arguments, assert_same_history, packed_trainer, padding_collator, stock_trainer, trained
from tests.words import small_tokenizer

WHOLE_STEPS = Packing(budget=64)


def padded_rows(side, labelled, width=32):
    """``labelled`` copies the ids into the labels, padding and all, as many tutorials do."""
    rows = []
    for row in random_rows(10):
        at = {"left": 0, "middle": 3, "right": width}[side]

        def padded(values, filling, at=at):
            return values[:at] + [filling] * (width - len(values)) + values[at:]

        ids, mask = padded(row["input_ids"], 2), padded([1] * len(row["input_ids"]), 0)
        rows.append(
            {"input_ids": ids, "attention_mask": mask, "labels": ids if labelled else padded(row["labels"], -100)}
        )
    return rows


def as_batch(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def assert_same_step_as_batch(model, batch, packing=WHOLE_STEPS):
    loss = model(**batch).loss
    loss.backward()
    expected = take_gradient(model)
    assert snugpack.backward(model, batch, packing=packing).item() == pytest.approx(loss.item(), rel=1e-5)
    assert distance(take_gradient(model), expected) < 1e-4


@pytest.mark.parametrize("name", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize("labelled", [False, True], ids=["masked", "labelled"])
@pytest.mark.parametrize("side", ["left", "middle", "right"])
def test_padding_of_any_kind_gives_the_stock_batchs_gradient(name, side, labelled):
    assert_same_step_as_batch(tiny_model(name, attention="sdpa"), as_batch(padded_rows(side, labelled)))


@pytest.mark.parametrize("packing", [None, WHOLE_STEPS], ids=["default", "whole steps"])
@pytest.mark.parametrize(("side", "labelled"), [("right", True), ("middle", False)])
def test_a_trainer_learns_from_padding_what_the_stock_one_does(side, labelled, packing, tmp_path):
    args, rows = arguments(tmp_path, eval_strategy="epoch"), padded_rows(side, labelled)
    sets = {"train_dataset": rows, "eval_dataset": rows}
    expected = trained(stock_trainer(args, data_collator=None, **sets))
    assert_same_history(trained(packed_trainer(args, packing=packing, **sets)), expected)


def shifted_rows():
    return [{"input_ids": row["input_ids"][:-1], "labels": row["labels"][1:]} for row in random_rows(10)]


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("name", ["bart", "pegasus"])
def test_a_model_that_does_not_shift_its_labels_makes_the_stock_run(name, accumulation, tmp_path):
    args = arguments(tmp_path, gradient_accumulation_steps=accumulation, eval_strategy="epoch")
    sets = {"train_dataset": shifted_rows(), "eval_dataset": shifted_rows()}
    expected = trained(stock_trainer(args, model=tiny_model(name), **sets))
    assert_same_history(trained(packed_trainer(args, model=tiny_model(name), **sets)), expected)


def test_such_a_model_gets_the_stock_gradient_in_a_loop_of_ones_own():
    assert_same_step_as_batch(tiny_model("bart"), padding_collator(shifted_rows()))


def test_without_labels_such_a_model_learns_the_next_token(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in random_rows(9)]
    trainer = packed_trainer(arguments(tmp_path, max_steps=1), model=tiny_model("bart"), train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(stock_step(tiny_model("bart"), rows)[0], rel=1e-5)


def test_a_model_that_averages_its_micro_batches_makes_the_stock_run(tmp_path):
    def run(make):
        trainer = make(arguments(tmp_path))
        trainer.model_accepts_loss_kwargs = False
        return trained(trainer)

    assert_same_history(run(packed_trainer), run(stock_trainer))


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_copies_of_a_row_keep_their_own_dropout(name):
    model, (row,) = tiny_model(name), random_rows(1)
    for layer in [module for module in model.base_model.modules() if type(module) is nn.Linear]:
        layer.add_module("dropout", nn.Dropout(0.3))
        layer.forward = lambda x, layer=layer: layer.dropout(nn.Linear.forward(layer, x))
    batch = padding_collator([row, row, {"input_ids": [5, 6], "labels": [5, 6]}])
    del batch["labels"]
    for training in True, False:
        model.train(training)
        with snugpack.packed(model) as savings:
            first, second, _ = model(**batch).logits
        one, other = snugpack.logprobs(model, [row, row])
        assert savings.packed_calls == 1
        assert torch.allclose(first, second, atol=1e-6) == torch.allclose(one, other, atol=1e-6) == (not training)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma2", {"final_logit_softcapping": 1.0}),
        ("granite", {"logits_scaling": 9.0}),
        ("mistral", {"sliding_window": 3}),
    ],
)
def test_a_configuration_that_changes_after_the_first_step_is_followed(name, change):
    model, rows = tiny_model(name), random_rows(6)
    snugpack.backward(model, rows)
    before = take_gradient(model)
    model.config.update(change)
    _, expected = stock_step(model, rows)
    snugpack.backward(model, rows)
    assert distance(take_gradient(model), expected) < 1e-4 and distance(before, expected) > 1e-2


def on_accumulators(model):
    model.nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in model.parameters()]
    return [node.register_prehook(lambda grads: (3 * grads[0],)) for node in model.nodes]


def tripled(kind):
    return lambda module, args, output: 3 * output if isinstance(module, kind) else None


def global_forward(model):
    silu = type(model.model.layers[0].mlp.act_fn)
    return [nn.modules.module.register_module_forward_hook(tripled(silu | nn.Linear))]


def global_before(model):
    down = model.model.layers[0].mlp.down_proj
    return [nn.modules.module.register_module_forward_pre_hook(lambda own, args: 3 * args[0] if own is down else None)]


def on_head(model):
    return [model.lm_head.register_forward_hook(tripled(nn.Linear))]


def backward_on_layer(model):
    return [model.model.layers[1].mlp.down_proj.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],))]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("register", [on_accumulators, global_forward, global_before, on_head, backward_on_layer])
def test_a_hook_that_comes_after_the_first_step_runs_as_in_the_stock_model(register, tied):
    model, rows = tiny_model(tie_word_embeddings=tied), random_rows(6)
    snugpack.backward(model, rows)
    before, handles = take_gradient(model), register(model)
    try:
        _, expected = stock_step(model, rows)
        snugpack.backward(model, rows, packing=Packing(budget=40))
    finally:
        for handle in handles:
            handle.remove()
    assert distance(take_gradient(model), expected) < 1e-4 and distance(before, expected) > 1e-2


@pytest.mark.parametrize("why", ["frozen", "no_grad"])
def test_backward_with_nothing_to_train_raises(why):
    model = tiny_model().requires_grad_(why != "frozen")
    with torch.set_grad_enabled(why != "no_grad"), pytest.raises(RuntimeError, match="has no gradient"):
        snugpack.backward(model, random_rows(3))


def test_a_trial_does_not_run_an_optimiser_that_steps_in_backward(tmp_path, monkeypatch):
    monkeypatch.setattr("snugpack.runner.budget.has_peak_counter", lambda device: True)
    monkeypatch.setattr("snugpack.runner.budget._peak_bytes", lambda runner, one: runner.trial(one) or 1)
    model, calls = tiny_model(), []
    model.lm_head.weight.register_post_accumulate_grad_hook(calls.append)
    packed_trainer(arguments(tmp_path, max_steps=1), model=model).train()
    assert len(calls) == 1


def test_the_library_leaves_the_environment_the_allocator_and_other_libraries_classes_alone(tmp_path, monkeypatch):
    def classes():
        files = [file for name, file in list(sys.modules.items()) if name.startswith(libraries)]
        kinds = {kind for file in files for kind in list(vars(file).values()) if isinstance(kind, type)}
        return {kind: {name: own for name, own in vars(kind).items() if callable(own)} for kind in kinds}

    libraries = "torch.nn.", "transformers.", "accelerate.", "peft.", "kernels."
    args = arguments(tmp_path, max_steps=2, eval_strategy="steps", save_strategy="steps", save_steps=1)
    stock_trainer(copy.deepcopy(args), eval_dataset=random_rows(3)).train()  # whatever the libraries do to each other
    environment, before, loaded = dict(os.environ), classes(), []
    monkeypatch.setattr(
        ctypes, "CDLL", lambda *args, load=ctypes.CDLL, **kw: loaded.append(args[0]) or load(*args, **kw)
    )
    packed_trainer(args, eval_dataset=random_rows(3)).train()
    trainer = stock_trainer(args, eval_dataset=random_rows(3))
    with snugpack.packed(trainer):
        trainer.train()
    after = classes()
    assert dict(os.environ) == environment and None not in loaded  # None is the C library
    assert [kind for kind in before if after.get(kind, before[kind]) != before[kind]] == []


def test_trl_shifts_the_labels_of_any_model_and_so_do_we(tmp_path):
    def run(kind):
        args = trl.SFTConfig(**arguments(tmp_path).to_dict() | {"gradient_checkpointing": False, "bf16": False})
        rows, model = datasets.Dataset.from_list(random_rows(9)), tiny_model("bart", vocab_size=320)
        return trained(kind(model, args, train_dataset=rows, processing_class=small_tokenizer()))

    assert_same_history(run(snugpack.trl.SFTTrainer), run(trl.SFTTrainer))


def test_a_noisy_input_does_not_make_shifted_labels_look_unshifted():
    batch = padding_collator(shifted_rows())
    batch["input_ids"][0, 12] = batch["labels"][0, 11] % 90 + 3
    assert_same_step_as_batch(tiny_model("bart"), batch)


def test_a_hook_on_the_whole_model_changes_its_logits_once():
    def halve(module, args, output):
        output.logits = output.logits / 2

    model, rows = tiny_model(), random_rows(4)
    model.register_forward_hook(halve)
    torch.testing.assert_close(snugpack.logprobs(model, rows), [stock_logprobs(model, row) for row in rows])


def mixing(share):
    return lambda module, args, output: output + share * output.cumsum(1) if share else output


@pytest.mark.parametrize("change", ["a factory's hook", "forward", "scale"])
def test_other_changes_to_a_model_that_has_been_probed_are_followed(change):
    model, rows = tiny_model("cohere"), random_rows(6)
    mlp = model.model.layers[0].mlp
    with mlp.register_forward_hook(mixing(0)):
        snugpack.backward(model, rows)
    snugpack.backward(model, rows)
    model.zero_grad()
    if change == "scale":
        model.logit_scale = 1.5
    elif change == "forward":
        mlp.forward = lambda x: type(mlp).forward(mlp, x).cumsum(1)
    else:
        mlp.register_forward_hook(mixing(1))
    _, expected = stock_step(model, rows)
    snugpack.backward(model, rows)
    assert distance(take_gradient(model), expected) < 1e-4


def doubling_the_loss(event):
    def change(self, args, state, control, model, **_):
        if state.global_step == 2 and "_loss_function" not in vars(model):
            stock = model.loss_function
            model.loss_function = lambda *args, **options: 2 * stock(*args, **options)

    return type("Doubling", (TrainerCallback,), {event: change})()


def test_a_loss_that_changes_between_two_steps_gives_the_stock_run(tmp_path):
    runs = (
        make(arguments(tmp_path), callbacks=[doubling_the_loss("on_step_end")])
        for make in (packed_trainer, stock_trainer)
    )
    assert_same_history(*map(trained, runs))


def test_one_that_changes_within_a_step_stops_the_run(tmp_path):
    with pytest.raises(snugpack.SnugpackError, match=r"own loss is not .* Make that change in on_step_end"):
        packed_trainer(arguments(tmp_path), callbacks=[doubling_the_loss("on_step_begin")]).train()


def test_a_hook_that_counts_its_calls_does_not_have_the_model_probed_at_every_step():
    model, calls = tiny_model(), 0

    def count(*_):
        nonlocal calls
        calls += 1

    model.model.norm.register_forward_hook(count)
    snugpack.backward(model, random_rows(3))
    before = calls
    snugpack.backward(model, random_rows(3))
    assert calls == before + 1

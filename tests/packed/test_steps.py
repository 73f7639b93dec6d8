"""A marked step of one's own loop against the stock model on the same micro-batches."""

import gc
import weakref

import numpy as np
import pytest
import torch

import snugpack
from snugpack import Packing, SnugpackError
from snugpack.attention.kept import Kept
from snugpack.calls import room
from tests.oracle import PACKED, distance, random_tree, take_gradient, tiny_model
from tests.packed.steps import (
    assert_same_step,
    cut,
    groups,
    loss_of,
    padded,
    plain_loop,
    tokens_through,
    tree_size,
    with_lora,
)

ROWS = groups()
BATCHES = cut(ROWS, 2)
TREE = Packing(mode="tree")
HYBRIDS = ["lfm2", "qwen3_next", "granitemoehybrid"]


@pytest.mark.parametrize("name", PACKED)
def test_every_forest_model_computes_the_steps_tree_once(name, caplog):
    savings = assert_same_step(BATCHES, model=tiny_model(name).train())
    assert savings.computed == tree_size(ROWS) and "only within" not in caplog.text


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["llama", "gpt2", *HYBRIDS[:2]])
def test_prompts_that_are_padded_on_the_left_as_in_grpo_are_shared(name, size):
    prompts, answers = padded([row[: 60 + row[10] % 5] for row in ROWS], left=True), padded([row[72:] for row in ROWS])
    whole = {**prompts, **{key: torch.cat([prompts[key], answers[key]], 1) for key in ("input_ids", "attention_mask")}}
    batches = [{key: values[start : start + size] for key, values in whole.items()} for start in range(0, 12, size)]
    savings = assert_same_step(batches, model=tiny_model(name).train())
    assert savings.computed < 0.33 * savings.real


@pytest.mark.parametrize("seed", range(24))
def test_random_trees_cuts_and_wrong_lookaheads(seed):
    rng = np.random.default_rng(seed)
    name = ["llama", "gemma2", "gpt2", *HYBRIDS][seed % 6]
    rows = [row["input_ids"] for row in random_tree(rng, 16)]

    def batches_of(rows):
        parts = np.split(rng.permutation(len(rows)), np.unique(rng.integers(1, len(rows), 5)))
        weights = rng.normal(size=len(rows)) * (rng.random(len(rows)) < 0.7)
        batches = [padded([rows[n] for n in part], rng.random() < 0.3, weights[part]) for part in parts]
        return [
            {**batch, "advantages": batch["weights"] * rng.integers(2, size=len(batch["weights"]))} for batch in batches
        ]

    batches = batches_of(rows[:12])
    changed = [[*row[: rng.integers(len(row))], 5, *row[-3:]] for row in rows[:6]]
    announced = [batches, batches_of(rows[4:]), batches_of([*rows[:6], *changed, *changed]), batches[:2] * 2][seed // 6]
    packing = Packing(mode="tree", budget=int(rng.integers(40, 200)) if seed % 5 == 4 else None)
    savings = assert_same_step(batches, model=tiny_model(name).train(), announced=announced, packing=packing)
    assert savings.packed_calls


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_each_token_goes_forward_and_backward_once(name, lora, reentrant):
    model = tiny_model(name).train()
    layer = model.model.norm
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with tokens_through(layer) as (forward, backward):
        assert_same_step(BATCHES, model=with_lora(model) if lora else model)
    stock = sum(batch["input_ids"].numel() for batch in BATCHES)
    assert sum(forward) == sum(backward) == stock + tree_size(ROWS)


def test_one_batch_can_stand_for_the_step():
    assert assert_same_step(BATCHES, announced=padded(ROWS)).computed == tree_size(ROWS)


def test_hidden_states_and_router_logits_of_a_kept_prefix_have_their_gradient():
    def loop(model, batches):
        for batch in batches:
            mask = batch["attention_mask"]
            output = model(batch["input_ids"], mask, output_hidden_states=True, output_router_logits=True)
            (output.aux_loss + output.hidden_states[1][mask.bool()].sin().mean()).backward()

    assert assert_same_step(BATCHES, loop, model=tiny_model("mixtral").train()).computed == tree_size(ROWS)


def test_adapters_modes_and_graphs_each_have_their_own_prefixes():
    def loop(model, batches):
        scores = []
        for batch in batches:
            with torch.no_grad(), model.disable_adapter():
                scores.append(loss_of(model, batch))
            with torch.no_grad(), torch.autocast("cpu"):
                loss_of(model, batch)
            (loss_of(model, batch) - scores[-1]).square().backward()
        return scores

    assert assert_same_step(BATCHES, loop, model=with_lora(tiny_model()).train()).computed == 3 * tree_size(ROWS)


# When the gradient is whole.


def read_after_each(model, batches):
    norms = []
    for batch in batches:
        loss_of(model, batch).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0))
    return norms


def optimiser_inside(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
    for half in batches[:3], batches[3:]:
        for number, batch in enumerate(half):
            loss = loss_of(model, batch)
            if not number:
                optimiser.zero_grad()  # as Lightning does
            loss.backward()
        optimiser.step()
    return [model.model.norm.weight.detach().clone()]


def one_backward(model, batches):
    sum(loss_of(model, batch) for batch in batches).backward()


def twice_backward(model, batches):
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward(retain_graph=True)
        (2 * loss).backward()


def asks_for_gradients(model, batches):
    asked = []
    for batch in batches:
        loss = loss_of(model, batch)
        asked += torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight, retain_graph=True)
        loss.backward(inputs=[model.model.embed_tokens.weight], retain_graph=True)
        loss.backward()
    return asked


def moves_weights_unseen(model, batches):
    for batch in batches:
        model.model.layers[0].mlp.up_proj.weight.data.mul_(1.1)
        loss_of(model, batch).backward()


def turns_a_dial(model, batches):
    for number, batch in enumerate(batches):
        model.model.layers[0].self_attn.scaling = 0.1 * (1 + number)
        loss_of(model, batch).backward()


def checkpoints_the_call(model, batches):
    for number, batch in enumerate(batches):
        start = torch.zeros((), requires_grad=True)
        compute = lambda start, batch=batch: start + loss_of(model, batch)  # noqa: E731
        torch.utils.checkpoint.checkpoint(compute, start, use_reentrant=bool(number % 2)).backward()


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (one_backward, None),
        (twice_backward, None),
        (asks_for_gradients, None),
        (read_after_each, "reads the gradient"),
        (optimiser_inside, "reads the gradient"),
        (moves_weights_unseen, "uses their .data"),
        (turns_a_dial, "changes from call to call"),
        (checkpoints_the_call, "whole call is checkpointed"),
    ],
)
def test_a_loop_sees_the_stock_gradient_whenever_it_looks(loop, reason, caplog):
    savings = assert_same_step(BATCHES, loop)
    assert caplog.text.count(reason or "only within") == bool(reason)
    assert reason or savings.computed == tree_size(ROWS)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_prefix_goes_backward_with_the_adapter_and_the_mode_that_it_went_forward_with(checkpointing):
    def loop(model, batches):
        for number, batch in enumerate(batches):
            model.train().set_adapter(("default", "other")[number % 2])
            loss_of(model, batch).backward()
        model.eval().requires_grad_(False)
        return [torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if "lora" in name])]

    def run(model):
        with snugpack.step(BATCHES):
            (gradient,) = loop(model, BATCHES)
        model.zero_grad()
        return gradient

    model = with_lora(tiny_model())
    model.add_adapter("other", model.peft_config["default"])
    if checkpointing:
        model.gradient_checkpointing_enable()
    expected = run(model)
    with snugpack.packed(model) as savings:
        assert distance(run(model), expected) < 1e-4 and savings.computed < 0.6 * savings.real
    assert not any(weight.requires_grad for weight in model.parameters())


def test_weights_that_are_lent_to_a_call_keep_nothing(caplog):
    def loop(model, batches):
        for batch in batches:
            lent = {name: 0.9 * weight for name, weight in model.named_parameters()}
            loss_of(lambda lent=lent, **inputs: torch.func.functional_call(model, lent, (), inputs), batch).backward()

    assert_same_step(BATCHES, loop)
    assert caplog.text.count("not its own") == 1


def test_a_stock_call_in_a_step_has_a_gradient_at_its_hidden_states():
    def loop(model, batches):
        output = model(batches[0]["input_ids"], output_hidden_states=True, use_cache=False)
        return torch.autograd.grad(output.logits.sin().sum(), output.hidden_states[1])

    assert_same_step(cut(ROWS[:1], 1), loop)


def test_backward_may_come_after_the_step_and_the_block():
    model = tiny_model().train()
    one_backward(model, BATCHES)
    expected = take_gradient(model)
    with snugpack.packed(model) as savings, snugpack.step(BATCHES):
        losses = [loss_of(model, batch) for batch in BATCHES]
    for loss in losses:
        loss.backward()
    assert distance(take_gradient(model), expected) < 1e-4 and savings.computed == tree_size(ROWS)


def test_an_exception_leaves_the_gradient_of_the_micro_batches_that_were_done():
    model = tiny_model().train()
    plain_loop(model, BATCHES[:3])
    expected = take_gradient(model)
    with pytest.raises(KeyError), snugpack.packed(model), snugpack.step(BATCHES):
        plain_loop(model, [*BATCHES[:3], {}])
    assert "grad" not in vars(torch.nn.Parameter) and distance(take_gradient(model), expected) < 1e-4


def test_weights_that_change_under_a_waiting_gradient_stop_the_step_by_name():
    model = tiny_model().train()
    with pytest.raises(SnugpackError, match="weights changed"), snugpack.packed(model), snugpack.step(BATCHES):
        plain_loop(model, BATCHES[:1])
        with torch.no_grad():
            model.model.norm.weight.mul_(2)
        plain_loop(model, BATCHES[1:])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_kept_tensor_outlives_its_step_although_the_losses_do(checkpointing, monkeypatch):
    model, kept, add = tiny_model().train(), [], Kept.add
    if checkpointing:
        model.gradient_checkpointing_enable()

    def watch(self, place, *tensors, **options):
        add(self, place, *tensors, **options)
        kept.extend(map(weakref.ref, self.tensors))

    monkeypatch.setattr(Kept, "add", watch)
    gc.disable()
    try:
        with snugpack.packed(model):
            with snugpack.step(BATCHES):
                losses = [loss_of(model, batch) for batch in BATCHES]
                for loss in losses:
                    loss.backward()
            assert kept and not any(tensor() is not None for tensor in kept)
    finally:
        gc.enable()


# Rows without a gradient.


def test_rows_without_an_advantage_and_their_prompts_cost_no_backward():
    tied = {tuple(ROWS[0][:70])}
    advantages = [float(tuple(row[:70]) not in tied) for row in ROWS]
    batches = [padded(ROWS[start : start + 4], weights=advantages[start : start + 4]) for start in (0, 4, 8)]
    batches = [{**batch, "advantages": batch["weights"]} for batch in batches]
    model = tiny_model().train()
    with tokens_through(model.model.norm) as (forward, backward):
        savings = assert_same_step(batches, model=model, packing=TREE)
    stock = sum(batch["input_ids"].numel() for batch in batches)
    assert sum(backward) - stock == tree_size([row for row, own in zip(ROWS, advantages, strict=True) if own])
    assert savings.without_backward == sum(forward) - sum(backward) > 70


@pytest.mark.parametrize("rows", [ROWS, groups(prompts=4, answers=1)], ids=["shared", "not shared"])
def test_a_step_without_any_gradient_leaves_zeros_where_the_stock_one_does(rows):
    model, batches = tiny_model().train(), [padded([row], weights=[0]) for row in rows]
    model.model.unused = torch.nn.Parameter(torch.ones(3))
    with tokens_through(model.model.norm) as (_, backward), snugpack.packed(model), snugpack.step(batches):
        plain_loop(model, batches)
    assert not backward
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == ["model.unused"]
    assert not take_gradient(model).any()


# Half precision, dropout and memory.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_a_loss_scale_is_as_close_to_float32_as_the_stock_run_is(dtype):
    model = tiny_model(attention="sdpa").train()

    def scaled_step(scale):
        optimiser, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler("cpu", init_scale=scale)
        with snugpack.step(BATCHES):
            for batch in BATCHES:
                with torch.autocast("cpu", dtype):
                    loss = loss_of(model, batch)
                scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        return take_gradient(model), scaler.get_scale()

    plain_loop(model, BATCHES)
    exact, (stock, _) = take_gradient(model), scaled_step(64.0)
    with snugpack.packed(model) as savings:
        (ours, scale), (_, lowered) = scaled_step(64.0), scaled_step(2.0**40)
    assert distance(ours, exact) < 1.5 * distance(stock, exact) and savings.computed == 2 * tree_size(ROWS)
    assert scale == 64 and lowered == 2.0 ** (39 if dtype == torch.float16 else 40)


def test_a_row_that_comes_again_gets_its_own_dropout():
    model, batches = tiny_model("gpt2", resid_pdrop=0.5).train(), cut(ROWS, 1)
    with snugpack.packed(model) as savings, snugpack.step(batches):
        outputs = [model(batch["input_ids"], use_cache=False).logits[0, :10] for batch in (*batches[:2], batches[0])]
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2]) and savings.packed_calls == 2


def test_with_less_memory_it_checkpoints_the_prefixes_then_keeps_fewer_then_none(monkeypatch):
    model, kinds = tiny_model(num_hidden_layers=8).train(), []
    for free in np.geomspace(3e7, 1e6, 18):
        monkeypatch.setattr(room, "free_bytes", lambda device, free=free: free)
        with tokens_through(model.model.layers[0].input_layernorm) as (forward, backward):
            savings = assert_same_step(cut(ROWS, 1), model=model)
        kept = "all" if savings.computed == tree_size(ROWS) else "some" if savings.packed_calls else "none"
        kinds.append((kept, len(forward) > len(backward)))
    assert list(dict.fromkeys(kinds)) == [("all", False), ("all", True), ("some", True), ("none", False)]


def test_a_given_budget_bounds_what_is_kept():
    model = tiny_model().train()
    with tokens_through(model.model.norm) as (forward, _):
        savings = assert_same_step(cut(ROWS, 1), model=model, packing=Packing(budget=100))
    assert max(forward) == 100 and tree_size(ROWS) < savings.computed < savings.real


def test_prefixes_that_run_out_of_memory_are_given_up(caplog):
    def fail(module, args):
        if args[0].shape[1] > 100:
            raise torch.OutOfMemoryError

    model = tiny_model().train()
    model.model.norm.register_forward_pre_hook(fail)
    assert_same_step(cut(ROWS, 1), model=model)
    assert caplog.text.count("memory ran out") == 1


# What cannot be kept.


def steering(model):
    offsets = iter(torch.arange(1e4) % len(BATCHES))
    model.model.register_forward_pre_hook(lambda *_: vars(steering).update(offset=next(offsets)))
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output + steering.offset)


def clamping(model):
    model.model.norm.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))


def on_the_accumulator(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    model.node = torch.autograd.graph.get_gradient_edge(weight).node
    model.node.register_hook(lambda *_: weight.grad.mul_(0.5) is None or None)


_LONG = {"rope_type": "longrope", "original_max_position_embeddings": 76, "short_factor": [1.0] * 4, "rope_theta": 9.0}


@pytest.mark.parametrize(
    ("name", "changes", "prepare", "reason"),
    [
        ("bloom", {}, None, "the rows layout"),
        ("llama", {"rope_parameters": {**_LONG, "long_factor": [4.0] * 4}}, None, "rotary scaling"),
        ("llama", {}, steering, "a hook changes"),
        ("llama", {}, clamping, "hooks on its weights"),
        ("llama", {}, on_the_accumulator, "hooks on its weights"),
    ],
)
def test_what_cannot_be_kept_is_shared_within_a_call_and_says_why_once(name, changes, prepare, reason, caplog):
    model = tiny_model(name, **changes).train()
    if prepare:
        prepare(model)
    assert_same_step(BATCHES, model=model)
    assert caplog.text.count("only within each call") == caplog.text.count(reason) == 1


def test_a_step_with_nothing_to_share_is_silent_and_stock(caplog):
    rows = np.random.default_rng(0).integers(3, 90, (6, 30)).tolist()
    assert not assert_same_step(cut(rows, 2), model=tiny_model("bloom").train()).packed_calls
    assert "only within" not in caplog.text


def test_a_step_that_cannot_be_read_ahead_says_so(caplog):
    with pytest.raises(SnugpackError, match="list of micro-batches"), snugpack.step(iter(BATCHES)):
        pass
    assert_same_step(BATCHES, announced=["a prompt", "another"])
    assert "hold no input_ids" in caplog.text

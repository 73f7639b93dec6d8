"""One call of a model under ``packed``, against the same call without it."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import snugpack
from snugpack import Packing, SnugpackError
from tests.encoders import ENCODERS, sentence_pairs, tiny_encoder
from tests.oracle import PACKED, ROWS, VOCABULARY, distance, random_rows, take_gradient, tiny_model


def padded(rows=None, side="right", pad_id=0):
    """``side``: where the padding is. ``holes`` puts it between each prompt and its answer, and on both ends."""
    rows = rows or random_rows(8)
    width = max(len(row["input_ids"]) for row in rows) + 3 * (side == "holes")
    ids, mask = torch.full((len(rows), width), pad_id), torch.zeros(len(rows), width, dtype=torch.long)
    for n, row in enumerate(rows):
        cells = torch.arange(len(row["input_ids"]))
        if side == "left":
            cells += width - len(cells)
        elif side == "holes":
            cells += n % 2 + 2 * (cells >= row["labels"].count(-100))
        ids[n, cells], mask[n, cells] = torch.tensor(row["input_ids"]), 1
    return {"input_ids": ids, "attention_mask": mask}


def own_loss(values, mask):
    weights = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    return (values * weights).sin()[mask.bool()].mean()


def compare(model, batch, read=lambda output: output.logits, packing=Packing(), **arguments):  # noqa: B008
    """The savings, once the values at real tokens and the gradient have been found equal."""
    mask = batch.get("attention_mask", torch.ones(len(next(iter(batch.values()))), 1).bool()[:, 0])

    def run():
        torch.manual_seed(0)
        values = read(model(**batch, **arguments))
        own_loss(values, mask).backward()
        return values[mask.bool()], take_gradient(model)

    expected, gradient = run()
    with snugpack.packed(model, packing) as savings:
        actual, packed_gradient = run()
    assert distance(actual, expected) < 1e-5 and distance(packed_gradient, gradient) < 1e-4
    return savings


def distinct_prefixes(rows):
    return len({tuple(row["input_ids"][: n + 1]) for row in rows for n in range(len(row["input_ids"]))})


@pytest.mark.parametrize("name", [*PACKED, *ROWS])
def test_every_real_token_is_the_stock_one_wherever_the_padding_is(name):
    model = tiny_model(name).train(name != "phimoe")
    for side in "right", "left", "holes":
        savings = compare(model, padded(side=side, pad_id=model.config.pad_token_id))
        assert savings.packed_calls == 1
        if side == "right":
            assert savings.computed == distinct_prefixes(random_rows(8))


@pytest.mark.parametrize(("name", "merges"), [("llama", True), ("opt", True), ("gpt2", False)])
def test_left_padded_rows_merge_only_if_the_model_cannot_tell_their_offsets(name, merges):
    savings = compare(tiny_model(name, attention="sdpa"), padded(side="left"))
    assert (savings.computed == distinct_prefixes(random_rows(8))) == merges


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_random_masks_and_given_positions(name):
    model = tiny_model(name)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        ids, mask = torch.tensor(rng.integers(3, 5, (6, 12))), torch.tensor(rng.random((6, 12)) < 0.7).long()
        ids[:, :5], mask[:3, :5], mask[5] = 3, 1, seed % 2
        positions = [{}, {"position_ids": torch.tensor(rng.integers(1, 3, (6, 12))).cumsum(1)}][seed % 3 == 0]
        assert compare(model, {"input_ids": ids, "attention_mask": mask}, **positions).packed_calls == 1


@pytest.mark.parametrize("name", ENCODERS)
def test_a_token_classifier_and_a_pooler(name):
    rows = sentence_pairs(8)
    batch = padded(rows, pad_id=1)
    if name in ("bert", "roberta"):
        batch["token_type_ids"] = padded([{"input_ids": row["token_type_ids"]} for row in rows])["input_ids"]
    savings = compare(tiny_encoder(name, transformers.AutoModelForTokenClassification), batch)
    assert savings.computed == batch["attention_mask"].sum()
    classifier = tiny_encoder(name, transformers.AutoModelForSequenceClassification)
    width = batch["input_ids"].shape[1]
    assert compare(classifier, batch, lambda output: output.logits[:, None].expand(-1, width, -1)).packed_calls == 1


@pytest.mark.parametrize("name", ["mixtral", "qwen3_next"])
def test_hidden_states_router_logits_and_tuples_come_back_in_the_padded_shape(name):
    model, batch = tiny_model(name), padded()

    def read(output):
        routed = [logits.view(*batch["input_ids"].shape, -1) for logits in output.router_logits]
        return torch.cat([*output.hidden_states, *routed], -1) + output.aux_loss

    assert compare(model, batch, read, output_hidden_states=True, output_router_logits=True).packed_calls == 1
    assert compare(model.model, batch, lambda output: output[0], return_dict=False).packed_calls == 1


def test_given_embeddings_lose_their_padding_and_merge_nothing():
    model, batch = tiny_model(), padded()
    embeddings = torch.randn(*batch["input_ids"].shape, 32)
    savings = compare(model, {"inputs_embeds": embeddings, "attention_mask": batch["attention_mask"]})
    assert savings.computed == savings.real == batch["attention_mask"].sum()


def test_virtual_tokens_are_given_embeddings():
    model = get_peft_model(tiny_model(), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    assert compare(model, padded(), lambda output: output.logits[:, 2:]).packed_calls == 1


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("how", ["reentrant", "plain", "wrapper"])
def test_two_calls_and_a_stock_one_before_one_backward_that_comes_after_the_block(how, name):
    model = get_peft_model(tiny_model(name), LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()
    batches = [padded(random_rows(6, seed), side) for seed, side in enumerate(["right", "left"])]

    def loss():
        return sum(own_loss(model(**batch, use_cache=False).logits, batch["attention_mask"]) for batch in batches)

    (2 * loss()).backward()
    expected = take_gradient(model)
    layers = model.base_model.model.model.layers
    if how == "wrapper":
        layers[0] = checkpoint_wrapper(layers[0])
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    with snugpack.packed(model) as savings:
        total = loss()
    total = total + loss()
    gc.collect()
    thread = threading.Thread(target=total.backward)  # as on a GPU
    thread.start()
    thread.join()
    assert savings.packed_calls == 2 and distance(take_gradient(model), expected) < 1e-4


@pytest.mark.parametrize("packing", [Packing(budget=30), Packing(mode="flat"), Packing(mode="off")], ids=str)
def test_a_budget_and_a_mode_apply(packing):
    model, sizes = tiny_model(), []
    model.model.norm.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:2].numel()))
    savings = compare(model, padded(), packing=packing)
    real = int(padded()["attention_mask"].sum())
    assert {"auto": sizes[-1] <= 30, "flat": sizes[-1] == real, "off": not savings.calls}[packing.mode]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_scoring_without_gradients_packs_and_its_unasked_cache_is_the_stock_one(name):
    model, batch = tiny_model(name).eval(), padded(side="left")
    more = {
        "input_ids": torch.full((8, 1), 5),
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1),
    }

    @torch.inference_mode()
    def two_calls():
        first = model(**batch)
        return torch.cat([first.logits[:, -1:], model(**more, past_key_values=first[1]).logits])

    expected = two_calls()
    with snugpack.packed(model) as savings:
        torch.testing.assert_close(two_calls(), expected, atol=1e-5, rtol=1e-5)
    assert (savings.packed_calls, savings.cached_calls) == (1, 1)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_generation_gives_the_same_answers_and_reads_a_repeated_prompt_once(name):
    model, batch, rows = tiny_model(name).eval(), padded(random_rows(3), side="left"), []

    def answers():
        torch.manual_seed(0)
        return model.generate(**batch, max_new_tokens=6, min_new_tokens=6, do_sample=True, num_return_sequences=4)

    expected = answers()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    with snugpack.packed(model) as savings:
        assert torch.equal(answers(), expected)
    assert (savings.calls, savings.cached_calls) == (0, 6)
    assert rows == [12 if name == "lfm2" else 3] + [12] * 5


def test_a_batch_with_nothing_to_gain_takes_the_stock_path_in_silence(caplog):
    ids = torch.randint(3, VOCABULARY, (4, 50), generator=torch.Generator().manual_seed(0))
    savings = compare(tiny_model(), {"input_ids": ids})
    assert (savings.calls, savings.packed_calls, savings.computed) == (1, 0, 200)
    assert [message.split(":")[0] for message in caplog.messages] == ["snugpack.packed saved 0% of the work"]


def mixed_embeddings(model):
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: output + output.mean(1, True))
    return model


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (tiny_model, {"output_attentions": True}, "output_attentions"),
        (tiny_model, {"position_ids": torch.arange(24)[None] % 12}, "several samples"),
        (tiny_model, {"some_bias": torch.zeros(1)}, "the argument some_bias"),
        (tiny_model, {"labels": torch.full((8, 24), 5)}, "predicted from padding"),
        (lambda: mixed_embeddings(tiny_model()), {}, "not causal"),
    ],
)
def test_a_call_that_cannot_be_served_takes_the_stock_path_and_says_why_once(make, arguments, reason, caplog):
    model, rows = make(), [*random_rows(7), {"input_ids": list(range(3, 27))}]
    batch = {name: values[:, :24] for name, values in padded(rows).items()}
    expected = model(**batch, **arguments).logits
    with snugpack.packed(model) as savings:
        for _ in range(2):
            assert torch.equal(model(**batch, **arguments).logits, expected)
    assert not savings.packed_calls
    assert [reason in message for message in caplog.messages if "stock path" in message] == [True]


def test_a_hook_that_adds_noise_to_embeddings_only_in_training_is_noticed(caplog):
    model = tiny_model().train()
    model.get_input_embeddings().register_forward_hook(lambda m, _, out: out * (1 + m.training * out.shape[1] / 100))
    assert not compare(model, padded()).packed_calls and "a hook changes its embeddings" in caplog.text


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_gradient_that_reaches_padding_stops_by_name(name):
    model = tiny_model(name)
    with snugpack.packed(model):
        logits = model(**padded()).logits
    assert logits.isfinite().all()
    with pytest.raises(SnugpackError, match="at padding"):
        logits.mean().backward()


def test_padding_that_a_head_may_read_unseen_is_computed(caplog):
    batch = padded(sentence_pairs(8), pad_id=1)
    frozen = tiny_encoder("bert", transformers.AutoModel).requires_grad_(False)
    answering = tiny_encoder("bert", transformers.AutoModelForQuestionAnswering)
    for model, graph in (frozen, True), (answering, False):
        with torch.set_grad_enabled(graph):
            expected = model(**batch)[0]
            with snugpack.packed(model):
                assert torch.equal(model(**batch)[0], expected)
    assert "frozen" in caplog.text and "softmax over positions" in caplog.text


@pytest.mark.parametrize("change", ["adapter", "input"])
def test_an_unasked_cache_is_not_computed_from_what_has_changed_since(change):
    model, batch = get_peft_model(tiny_model(), LoraConfig(init_lora_weights=False)).eval(), padded()
    with snugpack.packed(model), torch.no_grad(), model.disable_adapter() if change == "adapter" else nullcontext():
        cache = model(**batch)[1]
    if change == "input":
        batch["input_ids"] += 1
    with pytest.raises(SnugpackError, match="use_cache=True"):
        cache.get_seq_length()


def test_hooks_inside_the_backbone_are_told_of(caplog):
    model = tiny_model()
    model.model.layers[0].register_forward_pre_hook(lambda *_: None)
    assert compare(model, padded()).packed_calls and caplog.text.count("Your hooks") == 1


def test_threads_share_a_model():
    model, batch = tiny_model().eval(), padded()
    real = batch["attention_mask"].bool()
    expected = model(**batch).logits[real]
    with snugpack.packed(model), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: model(**batch, use_cache=n % 2 == 0).logits[real], range(16)))
    assert max(distance(result, expected) for result in results) < 1e-5


def test_a_classifier_that_would_pool_padding_takes_the_stock_path(caplog):
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_model().config)
    batch = padded(pad_id=2)
    with torch.no_grad():
        expected = model(**batch).logits
        with snugpack.packed(model):
            assert torch.equal(model(**batch).logits, expected)
    assert "pad_token_id" in caplog.text


def test_rotary_scaling_that_follows_the_length_is_the_stock_one():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    for side, extra in ("left", 0), ("right", 0), ("right", 9):
        batch = {name: torch.nn.functional.pad(x, (0, extra)) for name, x in padded(side=side).items()}
        savings = compare(
            tiny_model(rope_parameters=rope, max_position_embeddings=20), batch, packing=Packing(budget=40)
        )
        assert savings.packed_calls == (not extra)


def test_shared_dropout_is_said_once(caplog):
    model = tiny_model(attention_dropout=0.1).train()
    with snugpack.packed(model):
        model(**padded())
        model(**padded())
    assert caplog.text.count("Dropout is on") == 1


def test_the_model_is_stock_again_after_an_exception_and_a_copy_is_its_own(caplog):
    model = tiny_model(attention="sdpa")
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    with pytest.raises(IndexError), snugpack.packed(model):
        model(**padded())
        twin = copy.deepcopy(model)
        assert b"snugpack" not in pickle.dumps(model)
        model(**{**padded(), "input_ids": padded()["input_ids"] + 1000})
    assert {name: set(vars(module)) for name, module in model.named_modules()} == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert model.config._attn_implementation == "sdpa" and "of the work" in caplog.messages[-1]
    assert twin.model.forward.__func__ is type(twin.model).forward and twin.model.forward.__self__ is twin.model
    assert b"snugpack" not in pickle.dumps(twin)
    torch.nn.init.zeros_(twin.model.norm.weight)
    assert not twin(**padded()).logits.any()


def test_our_own_passes_are_left_alone():
    model, rows = tiny_model(), random_rows(6)
    expected = snugpack.backward(model, rows)
    with snugpack.packed(model) as savings:
        assert snugpack.backward(model, rows) == expected
    assert not savings.calls


@pytest.mark.parametrize(
    ("target", "packing", "message"),
    [("a name", Packing(), "holds none"), (None, Packing(order="grouped"), "packing.order")],
)
def test_what_cannot_apply_is_refused(target, packing, message):
    with pytest.raises(SnugpackError, match=message), snugpack.packed(target or tiny_model(), packing):
        pass

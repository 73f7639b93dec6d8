"""``snugpack gist learn`` on a tiny model, whose teacher is scripted. The stock library loads the result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.scripted_teacher import answer_to, numbered_tools, scripted
from snugpack.gist.learnt.calls import ToolCall, calling_turn
from snugpack.gist.learnt.requests import OPENINGS
from snugpack.recipe import read_recipe
from snugpack.runner import Runner
from snugpack.tasks.tools import ToolsTask
from tests.data.test_templates import SHIPPED
from tests.oracle import distance, stock_step, take_gradient
from tests.words import command, figures, logged, model_folder, refusal, small_tokenizer, write_json, write_rows

TOOLS, ASKED = numbered_tools(3), [{"role": "user", "content": "use tool1 for 5"}]
WORDS = "model.name=base", "tools=tools.json", "training.output_dir=run", "packing.budget=2048"
WORDS += "training.use_cpu=true", "training.bf16=false"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SNUGPACK_CACHE", str(tmp_path / "cache"))
    base("llama", tie_word_embeddings=True)
    write_json(Path("tools.json"), TOOLS)


def base(name, **changes):
    model_folder(Path("base"), name, SHIPPED["qwen2_5"].read_text(), max_position_embeddings=8192, **changes)


def learn(*more, answer=answer_to):
    with scripted(small_tokenizer(), answer):
        return figures("gist", "learn", *WORDS, "training.max_steps=2", *more)


def course(*more, answer=answer_to):
    with scripted(small_tokenizer(), answer):
        task = ToolsTask(read_recipe(["task=tools", *WORDS, *more]))
        return task, task.course


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2"])
def test_the_folder_reads_the_tokens_as_they_were_trained_and_is_the_base_without_them(name, monkeypatch):
    base(name, tie_word_embeddings=True)
    finish, seen = ToolsTask.finish, []
    monkeypatch.setattr(ToolsTask, "finish", lambda task, *given: seen.append(task) or finish(task, *given))
    tools = learn()["tools"]
    assert tools["learnt"] == 3 and 4.9 < tools["tokens_before"] / tools["tokens_after"] < 5.2
    tokenizer, stock = AutoTokenizer.from_pretrained("run"), AutoModelForCausalLM.from_pretrained("run")
    old = len(small_tokenizer())

    def prompt(tools):
        return tokenizer.apply_chat_template(ASKED, tools, add_generation_prompt=True, return_tensors="pt").input_ids

    ids = prompt(TOOLS[::-1])
    assert (ids >= old).sum() == tools["tokens_after"] and seen[0].model.get_input_embeddings().change.any()
    torch.testing.assert_close(stock(ids).logits[..., :old], seen[0].model(ids).logits[..., :old], atol=1e-4, rtol=1e-4)
    ids = prompt(numbered_tools(5)[3:])
    assert torch.equal(
        stock(ids).logits[..., :old], AutoModelForCausalLM.from_pretrained("base")(ids).logits[..., :old]
    )
    drawn = stock.generate(ids[:, :9].expand(16, -1), do_sample=True, temperature=50.0, top_k=0, max_new_tokens=20)
    assert stock(ids).logits.isfinite().all()
    assert drawn.max() < old and stock.config.vocab_size % 64 == 0
    assert [file.name for file in Path("run").glob("*.safetensors")] == ["model.safetensors"]


def test_a_step_has_the_stock_gradient_and_computes_its_tools_once():
    task, _ = course()
    rows = [task.data.train[index] for index in task.first_epoch()[0]]
    paths = [sample.paths[0] for sample in task.planner.loss.samples(rows, epoch=0, training=True)]
    loss, expected = stock_step(
        task.model, [{"input_ids": p.tokens.tolist(), "labels": p.labels.tolist()} for p in paths]
    )
    result = Runner(task.model, task.planner).backward(rows)
    assert result.outcome.loss.item() == pytest.approx(loss, rel=1e-5)
    assert distance(take_gradient(task.model), expected) < 1e-4 and result.plan.computed < 0.3 * result.plan.real


def test_every_kind_of_answer_is_taught_but_none_that_breaks_its_schema_or_is_held_out():
    def careless(prompt, number):
        return answer_to(prompt, number).replace('"count": ', '"count": 99999' if number % 4 == 0 else '"count": ')

    task, written = course(answer=careless)
    texts = [task.prompts.text(lesson.answer) for lesson in written.lessons]
    assert {text.count("<tool_call>") for text in texts} == {0, 1, 2} and not any("99999" in text for text in texts)
    assert any(one.excludes for one in written.lessons) and any(
        one.messages[-1]["role"] == "tool" for one in written.lessons
    )
    taught = json.dumps([lesson.messages for lesson in written.lessons])
    assert written.questions and not any(f'{one.messages[0]["content"]}"' in taught for one in written.questions)


def test_the_users_requests_take_the_place_of_written_ones_and_stay_out_of_the_folder():
    write_rows(
        Path("asked.jsonl"), [{"prompt": f"Jane says use tool0 for {n}"} for n in range(16)] + [{"prompt": "Jane"}]
    )
    _, written = course("data.train=asked.jsonl")
    firsts = [one.messages[0]["content"] for one in written.lessons if one.needs == [0] and not one.excludes]
    assert sum("Jane" in text for text in firsts) >= 13 and not any(text.startswith(OPENINGS) for text in firsts)
    learn("data.train=asked.jsonl")
    assert not any(b"Jane" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_no_turn_of_a_held_out_chat_is_learnt_from():
    def chat(number):
        asked, made = (
            {"role": "user", "content": f"use tool0 for {number}"},
            calling_turn([ToolCall("tool0", {"count": 1})]),
        )
        return {"messages": [asked, made, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "Done"}]}

    write_rows(Path("chats.jsonl"), list(map(chat, range(10_000, 10_016))))
    _, written = course(
        "data.train=chats.jsonl", answer=lambda prompt, n: answer_to(prompt.replace("for 100", "for "), n)
    )
    held = {one.messages[0]["content"] for one in written.questions if one.tool == 0}
    assert len(held) == 3 and not any(text in json.dumps(one.messages) for one in written.lessons for text in held)


@pytest.mark.parametrize("wrong", ["no", '<tool_call>\n{"name": "tool2", "arguments": {"count": 9999}}\n</tool_call>'])
def test_a_tool_whose_tokens_fail_stays_text(wrong):
    def forgetful(prompt, number):
        return wrong if "<|tool_" in prompt and "use tool2" in prompt else answer_to(prompt, number)

    tools = learn(answer=forgetful)["tools"]
    assert tools["stay_text"] == ["tool2"] and tools["same_calls"] == tools["requests"] - 3
    text = AutoTokenizer.from_pretrained("run").apply_chat_template(ASKED, TOOLS, tokenize=False)
    assert ["Does job 1" in text, "Does job 2" in text] == [False, True]


def test_a_resumed_run_ends_as_the_unbroken_one_and_knows_its_tools():
    words = "training.max_steps=4", "training.save_steps=2"
    learn(*words)
    losses, weights = logged(Path("run")), Path("run/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoint-4")
    Path("run/results.json").unlink()
    learn(*words, "training.resume_from_checkpoint=true")
    assert logged(Path("run")) == losses and Path("run/model.safetensors").read_bytes() == weights
    assert "gist.share was 0.2" in refusal(
        "gist", "learn", *WORDS, "training.resume_from_checkpoint=true", "gist.share=0.3"
    )
    Path("run/results.json").unlink()
    rows = Path("run/checkpoint-4/tools_model.safetensors")
    rows.write_bytes(rows.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    assert "from a newer snugpack" in refusal("gist", "learn", *WORDS, *words, "training.resume_from_checkpoint=true")
    write_json(Path("tools.json"), numbered_tools(4))
    with scripted(small_tokenizer(), lambda *_: pytest.fail("requests were written first")):
        said = refusal("gist", "learn", *WORDS, "training.resume_from_checkpoint=true")
    assert "the content of tools=tools.json has changed" in said


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_computes_in_bfloat16_if_it_has_that(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert ToolsTask(read_recipe(["task=tools", *WORDS[:-1]])).args.bf16 == has_bf16


def test_plan_counts_the_tokens_without_any_weights():
    Path("base/model.safetensors").unlink()
    plan = figures("plan", "task=tools", *WORDS, "gist.share=0.1", "--report", "plan.html")
    assert plan["tools"] == 3 and 9 < plan["tokens_before"] / plan["tokens_after"] < 11
    assert (
        "tokens after" in Path("plan.html").read_text()
        and "tokens after" in command("plan", "task=tools", *WORDS).stdout
    )


def test_what_cannot_be_learnt_is_refused_early_with_its_reason():
    assert "made 0 valid calls of tool0" in refusal("gist", "learn", *WORDS, "generate.max_new_tokens=4")
    write_json(Path("bad.json"), [{"name": "a", "parameters": {"properties": {"x": {"type": "day"}}}}, {}, *TOOLS])
    assert "2 tools cannot be served" in refusal("gist", "learn", *WORDS, "tools=bad.json")
    assert "over data.max_length=256" in refusal("plan", "task=tools", *WORDS, "data.max_length=256")
    model_folder(Path("plain"))
    assert "writes no tools" in refusal("gist", "learn", *WORDS, "model.name=plain")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["llama", "phi"])  # Phi's head has a bias
def test_a_server_that_suppresses_nothing_finds_the_new_tokens_among_the_least_likely(name):
    base(name)
    learn()
    old, stock = len(small_tokenizer()), AutoModelForCausalLM.from_pretrained("run")
    ids = AutoTokenizer.from_pretrained("run").apply_chat_template(ASKED, TOOLS, return_tensors="pt").input_ids
    logits = stock(ids).logits[0]
    assert (logits[:, old:].amax(1) < logits[:, :old].quantile(0.9, dim=1)).all()
    assert logits[:, old:].mean() < logits[:, :old].mean() - 0.1 * logits[:, :old].std()


@pytest.mark.cuda
def test_tools_are_learnt_on_a_card_with_the_cpus_losses():
    learn()
    with scripted(small_tokenizer()):
        summary = figures("gist", "learn", *WORDS[:2], "training.output_dir=card", "training.max_steps=2")
    assert summary["tools"]["learnt"] == 3 and logged(Path("card")) == pytest.approx(logged(Path("run")), rel=0.03)

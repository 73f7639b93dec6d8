import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from snugpack import SnugpackError
from snugpack.gist import GistModel, Gists
from snugpack.gist.data.tools import read_tool
from snugpack.gist.inference.calls import checked, read_answer, safe
from snugpack.gist.inference.decoding import Decoder

EXAMPLES = Path(__file__).parents[2] / "examples"
TOOLS = EXAMPLES / "gist-tools.json"
TABLE = {"city": "York", "seats": 2, "area": "terrace"}


@pytest.fixture(scope="module")
def fluent(train, tmp_path_factory):
    """A model that has learned two calls by heart, under the ids that `compress` gives."""
    records = []
    for tool, said, arguments in zip(json.loads(TOOLS.read_text()), "ab", [TABLE, {"size": "large"}], strict=True):
        read = read_tool(tool["function"], tool["function"]["name"])
        text = {"input": f'"USER: {said}" Call:', "output": read.answer(arguments)}
        records.append({"instruction": read.documentation.as_json("")} | text)
    path = tmp_path_factory.mktemp("calls") / "calls.json"
    path.write_text(json.dumps(records))
    return train(f"data.train={path}", "training.max_steps=80", "training.logging_steps=80")


@pytest.fixture(scope="module")
def gist_file(cli, fluent, tmp_path_factory):
    path = tmp_path_factory.mktemp("gists") / "tools.safetensors"
    figures = cli("gist", "compress", f"model.name={fluent}", f"tools={TOOLS}", f"gist.file={path}")
    assert (figures["functions"], figures["stored_gists"]) == (["book_table", "order_shirt"], 5 + 10)
    return path


def test_call_prints_real_names_values_and_types(cli, fluent, gist_file, tmp_path):
    words = ["gist", "call", f"model.name={fluent}", f"gist.file={gist_file}"]
    assert cli(*words, "function=book_table", "prompt=a")["arguments"] == TABLE
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "b"}]')
    assert cli(*words, "function=order_shirt", f"dialogue={tmp_path}/chat.json")["arguments"] == {"size": "large"}
    assert "Name one with function=NAME" in cli.refusal(*words, "prompt=a")
    assert "Did you mean book_table" in cli.refusal(*words, "prompt=a", "function=booktable")
    assert "Leave out early turns" in cli.refusal(*words, f"prompt={'z ' * 2000}", "function=book_table")
    short = [*words, "function=book_table", "prompt=a", "generate.max_new_tokens=3"]
    assert "the tokens ran out" in cli.refusal(*short)
    assert "no valid call (it is not valid JSON)" in cli.refusal(*short, "gist.constrain=false")


def test_python_calls_different_tools_in_one_batch(fluent, gist_file):
    model = GistModel.load(fluent)
    for gists in Gists.load(gist_file), model.compress(json.loads(TOOLS.read_text())):
        calls = model.call_batch(gists, ["b", "a", "b"], function=["order_shirt", "book_table", "order_shirt"])
        assert [call.arguments for call in calls] == [{"size": "large"}, TABLE, {"size": "large"}]
    with pytest.raises(SnugpackError, match=r"documentation of long has .* tokens"):
        model.compress({"name": "long", "description": "z " * 2000})


@pytest.mark.parametrize("mode", ["blind", "off"])
def test_an_adapters_gist_file_serves_it_after_reloading(train, tmp_path, mode):
    folder = train("model.lora.rank=2", f"gist.mode={mode}")
    model = GistModel.load(folder)
    gists = model.compress([{"name": "now"}, *json.loads(TOOLS.read_text())])
    gists.save(tmp_path / "gists")
    asked = {"dialogues": ["a", "b"], "function": ["now", "book_table"], "max_new_tokens": 4}
    assert GistModel.load(folder).call_batch(Gists.load(tmp_path / "gists"), **asked) == model.call_batch(
        gists, **asked
    )


def test_convert_takes_the_shuffle_as_a_flag_or_as_a_setting(cli, tmp_path):
    def written(*words):
        cli("gist", "convert", EXAMPLES / "sgd", "--out", tmp_path, "--use_index", "--overwrite", *words)
        return (tmp_path / "dev.json").read_text()

    assert written("--shuffle=sample") == written("shuffle=sample") != written()
    assert "train.json already exists" in cli.refusal("gist", "convert", EXAMPLES / "sgd", "--out", tmp_path)


def test_no_preference_leaves_an_argument_out_and_missing_ones_are_listed():
    tool = read_tool(json.loads(TOOLS.read_text())[0]["function"], "")
    text = json.dumps(dict.fromkeys(tool.signature.arguments, "dontcare"))
    call = checked(
        read_answer(text, [tool.signature], named=False, constrained=False), [tool.signature], no_preference=True
    )
    assert (call.arguments, call.missing) == ({}, ["city"])
    assert safe(call).arguments is None and "lacks the required city" in safe(call).fault


def test_the_gist_file_holds_no_descriptions_and_serves_only_its_own_model(cli, checkpoint, gist_file):
    assert b"restaurant" not in gist_file.read_bytes()
    words = [f"model.name={checkpoint}", f"gist.file={gist_file}", "function=book_table", "prompt=a"]
    assert "made by another model" in cli.refusal("gist", "call", *words)


def test_a_file_that_is_newer_cut_short_or_something_else_is_refused_and_not_replaced(cli, fluent, gist_file, tmp_path):
    with safe_open(gist_file, "pt") as file:
        save_file(load_file(gist_file), tmp_path / "newer", file.metadata() | {"version": "3"})
    (tmp_path / "short").write_bytes(gist_file.read_bytes()[:-9])
    save_file({"weight": torch.zeros(1)}, tmp_path / "weights")
    for name, message in (
        ("newer", "of version 3"),
        ("short", "damaged"),
        ("weights", "not a gist file"),
        ("no", "no gist"),
    ):
        with pytest.raises(SnugpackError, match=message):
            Gists.load(tmp_path / name)
    words = [f"model.name={fluent}", f"tools={TOOLS}", f"gist.file={tmp_path}/weights"]
    assert "Choose another gist.file" in cli.refusal("gist", "compress", *words)
    assert list(load_file(tmp_path / "weights")) == ["weight"]


def test_two_processes_give_the_predictions_and_scores_of_one(cli, checkpoint, sgd, tmp_path):
    words = ["gist", "eval", f"model.name={checkpoint}", f"data.train={sgd}", "training.use_cpu=true"]
    words += ["generate.max_new_tokens=6", "training.per_device_eval_batch_size=1", "gist.eval_samples=3"]
    alone = cli(*words)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", "-m", "snugpack", *words, f"gist.predictions={tmp_path}/p.jsonl"]
    shared = json.loads(subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE, timeout=600).stdout)
    lines = Path(alone["predictions"]).read_text().splitlines()
    assert (tmp_path / "p.jsonl").read_text().splitlines() == lines
    assert len({json.loads(line)["uid"] for line in lines}) == 3
    assert (alone["processes"], shared["processes"]) == (1, 2)
    assert shared["answer_loss"] == pytest.approx(alone["answer_loss"], abs=1e-5)


def test_tools_that_could_not_be_called_are_refused_together(fluent, tmp_path):
    model = GistModel.load(fluent)
    sizes = {"properties": {"size": {"enum": ["<|rewrite|>"]}}}
    with pytest.raises(SnugpackError, match=r"(?s)strip<.slot_gist.>.*cannot write"):
        model.compress([{"name": "strip<|slot_gist|>"}, {"name": "sizes", "parameters": sizes}])
    (tmp_path / "tools.json").write_text('[{"name": "book", "description": "Book", "name": "cancel"}]')
    with pytest.raises(SnugpackError, match=r"tools\.json: the key 'name' appears twice"):
        model.compress(tmp_path / "tools.json")


def test_the_default_length_fits_a_call_of_many_arguments_and_spare_rows_are_never_written(train, monkeypatch):
    model = GistModel.load(train("gist.keep_names=true", "model.config.max_position_embeddings=8192"))
    properties = {f"argument_{n}": {"enum": ["a"]} for n in range(70)}
    gists, forward = model.compress({"name": "wide", "parameters": {"properties": properties}}), Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *given: torch.nn.functional.pad(forward(*given), (0, 9), value=99))
    call = model.call(gists, "a", function="wide")
    assert not call.cut and call.text.endswith(" }") and "argument_69" in call.text

import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import trl
from typer.testing import CliRunner

from snugpack.cli import app
from snugpack.data.files import packs as packfile
from tests.encoders import tiny_tokenizer
from tests.oracle import random_rows, stock_loss, tiny_model

ROWS = [*random_rows(39), {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model().save_pretrained(folder)
    return f"model.name={folder}"


@pytest.fixture(autouse=True)
def rows_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows.jsonl", ROWS)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def invoke(*words):
    return CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)


def pack(model, *words):
    return invoke("pack", model, "data.train=rows.jsonl", "data.max_length=64", *words)


def load():
    return datasets.load_dataset("parquet", data_files="packs.parquet", split="train", cache_dir="cache")


@pytest.mark.parametrize("pad", [False, True])
def test_every_row_is_in_one_pack_with_its_own_labels_and_positions(model, pad, monkeypatch):
    monkeypatch.setattr(packfile, "_GROUP", 200)
    result = pack(model, f"pack.pad={pad}")
    figures, packs, seen = json.loads(result.stdout), load(), []
    assert packs.column_names == ["input_ids", "labels", "position_ids", "seq_lengths", "rows"]
    for one in packs:
        rows = [ROWS[number - 1] for number in one["rows"]]
        lengths = [len(row["input_ids"]) for row in rows]
        room = 64 - sum(lengths) if pad else 0
        assert sum(lengths) <= 64
        assert one["seq_lengths"] == lengths + [room] * bool(room)
        assert one["input_ids"] == [token for row in rows for token in row["input_ids"]] + [0] * room
        assert one["labels"] == [label for row in rows for label in [-100, *row["labels"][1:]]] + [-100] * room
        assert one["position_ids"] == [position for length in one["seq_lengths"] for position in range(length)]
        seen += one["rows"]
    assert sorted(seen) == list(range(1, 41)) != seen
    assert figures["packs"] == len(packs) == figures["lower_bound"]
    assert figures["fill"] == pytest.approx(sum(len(row["input_ids"]) for row in ROWS) / (64 * len(packs)))
    assert f"Packing factor {40 / len(packs):.2f}" in result.stderr


def test_the_settings_reach_the_packer_and_a_folders_files_are_told_apart(model):
    Path("parts").mkdir()
    write("parts/a.jsonl", ROWS[:25])
    write("parts/b.jsonl", ROWS[25:])
    pack(model, "data.train=parts", "pack.max_per_pack=2", "pack.algorithm=spfhp", "training.output_dir=out")
    table = pq.read_table("out/packs.parquet")
    assert json.loads(table.schema.metadata[b"snugpack.packs"])["files"] == ["parts/a.jsonl", "parts/b.jsonl"]
    assert max(map(len, table["rows"].to_pylist())) == 2
    for one in table.to_pylist():
        rows = [ROWS[25 * file + number - 1] for file, number in zip(one["files"], one["rows"], strict=True)]
        assert one["input_ids"] == [token for row in rows for token in row["input_ids"]]


@pytest.mark.parametrize("pad", [False, True])
def test_train_reads_packs_back_as_their_samples_and_gives_the_advice(model, pad):
    packs = json.loads(pack(model, f"pack.pad={pad}").stdout)["packs"]
    words = ["data.train=packs.parquet", f"training.per_device_train_batch_size={packs}", "training.max_steps=1"]
    result = invoke("train", model, *words)
    assert json.loads(result.stdout)["train_loss"] == pytest.approx(stock_loss(tiny_model(), ROWS).item(), rel=1e-5)
    assert f"40 samples in {packs} packs" in result.stderr
    assert f"training.adam_beta1={0.9 ** (40 / packs):.6g}" in result.stderr


@pytest.mark.parametrize("pad", [False, True])
def test_trls_padding_free_trainer_gets_the_loss_and_gradient_of_the_samples_alone(model, pad):
    pack(model, f"pack.pad={pad}")
    packs, tokenizer, stock = load(), tiny_tokenizer(), tiny_model()
    tokenizer.eos_token = "[SEP]"
    loss = stock_loss(stock, ROWS)
    loss.backward()
    norm = np.sqrt(sum(float(p.grad.square().sum()) for p in stock.parameters()))
    config = trl.SFTConfig(
        "trl",
        padding_free=True,
        max_length=None,
        per_device_train_batch_size=len(packs),
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.SFTTrainer(tiny_model(attention="sdpa"), config, train_dataset=packs, processing_class=tokenizer)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)


def test_a_failed_write_leaves_no_file(model, monkeypatch):
    write_table, calls = pq.ParquetWriter.write_table, []

    def fill_the_disk(writer, table):
        calls.append(table)
        if len(calls) == 2:
            raise OSError("No space left on device")
        write_table(writer, table)

    monkeypatch.setattr(packfile, "_GROUP", 200)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", fill_the_disk)
    assert "No space left" in pack(model).stderr
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_packs_of_a_later_version_are_refused(model, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(packfile, "VERSION", 2)
        pack(model)
    assert "version 2, from a newer snugpack" in invoke("plan", model, "data.train=packs.parquet").stderr


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("pack.out=taken.parquet", "already exists"),
        ("pack.out=rows.jsonl", "must end in .parquet"),
        ("data.max_length=8", "rows.jsonl, row 1: "),
        ("data.train=taken.parquet", "not a whole Parquet file"),
        ("pack.max_per_pack=0", "must be 1 or more"),
        ("pack.algorithm=ffd", "bfd"),
        ("task=dpo", "not task=dpo"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(model, word, message):
    Path("taken.parquet").write_text("mine")
    result = pack(model, word)
    assert (result.exit_code, Path("taken.parquet").read_text()) == (1, "mine")
    assert message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["rows.jsonl", "taken.parquet"]

"""What a run chooses on a card, and how often it waits for one. These need the simulator."""

from unittest import mock

import pytest
import torch

import snugpack
from snugpack.attention import kernels
from snugpack.private import flash
from snugpack.private.flash import Functions
from snugpack.probe import probe
from tests.cuda.cards import SIMULATOR
from tests.cuda.stand_ins import NEWER
from tests.oracle import tiny_model

pytestmark = [pytest.mark.cuda(brief=9), pytest.mark.skipif(SIMULATOR is None, reason="needs the simulated card")]


def wrong(*tensors, **options):
    out, *rest = NEWER[3].forward(*tensors, **options)
    return 2 * out, *rest


def refusing(*_, **__):
    raise AssertionError("not for this card")


@pytest.mark.parametrize(
    ("name", "major", "found", "chosen", "said"),
    [
        ("llama", 9, NEWER, ["FlashAttention 3", "FlashAttention 4", "flash"], None),
        ("llama", 10, NEWER, ["FlashAttention 4", "flash"], None),
        ("llama", 8, NEWER, ["flash"], None),
        ("gemma2", 8, NEWER, ["FlashAttention 3"], None),
        ("gpt_oss", 8, {}, ["flash"], None),
        ("llama", 9, {}, ["flash"], "FlashAttention 3 would be faster"),
        (
            "llama",
            9,
            {3: Functions(wrong, NEWER[3].backward)},
            ["flash"],
            "FlashAttention 3 attention kernel (its output",
        ),
        ("llama", 10, {4: Functions(NEWER[4].forward, refusing)}, ["flash"], "(not for this card)"),
    ],
)
def test_a_kernel_that_is_missing_or_wrong_is_passed_over_in_one_line(
    name, major, found, chosen, said, monkeypatch, caplog
):
    monkeypatch.setattr(SIMULATOR.STATE, "cap", (major, 0))
    monkeypatch.setattr(kernels, "flash_functions", found.get)
    options = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
    with torch.autocast("cuda", torch.float16):
        layout = probe(tiny_model(name, **options).cuda()).layout
    assert [kernel.name for kernel in layout.varlen] == chosen
    lines = [record.message for record in caplog.records if record.name == "snugpack"]
    assert [said in line for line in lines] == [True] if said else not lines


def test_a_kernel_that_is_installed_and_does_not_load_is_named_with_its_error(monkeypatch, tmp_path, caplog):
    (tmp_path / "flash_attn_interface.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setattr(SIMULATOR.STATE, "cap", (9, 0))
    monkeypatch.setattr(kernels, "flash_functions", flash.flash_functions.__wrapped__)
    with mock.patch.dict(flash.BROKEN), torch.autocast("cuda", torch.float16):
        assert [kernel.name for kernel in probe(tiny_model().cuda()).layout.varlen] == ["flash"]
    assert "FlashAttention 3 would be faster here, but it does not load (undefined symbol)" in caplog.text


def test_a_call_under_packed_waits_once_for_its_rows_and_once_for_the_guard_of_its_padding(monkeypatch):
    model, prompt = tiny_model().cuda(), torch.randint(3, 90, (1, 400)).expand(2, -1)
    mask = (torch.arange(410) < torch.tensor([[410], [405]])).long()
    ids = [torch.cat([prompt, torch.randint(3, 90, (2, 10))], dim=1) for _ in range(4)]
    batches = [{"input_ids": one, "attention_mask": mask, "labels": one.masked_fill(mask == 0, -100)} for one in ids]
    batches = [{name: one.cuda() for name, one in batch.items()} for batch in batches]
    with snugpack.packed(model, snugpack.Packing(mode="tree")) as savings:
        for counted in False, True:
            monkeypatch.setattr(SIMULATOR.STATE, "count", counted)
            SIMULATOR.SYNCS.clear()
            with snugpack.step(batches):
                for batch in batches:
                    model(**batch, use_cache=False).loss.backward()
    waits = {place: count for place, count in SIMULATOR.SYNCS.items() if "stand_ins" not in place[1]}
    assert savings.computed < savings.real / 4 and sum(waits.values()) <= 2 * len(batches) + 2, waits

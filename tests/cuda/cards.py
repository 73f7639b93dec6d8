"""The cards that the CUDA tests run on: the machine's own, or the three of a simulator that has been plugged in.

SNUGPACK_PRETEND_CARD names a folder whose ``run`` starts Python with a module ``card``. That makes CPU tensors say
``cuda``, and lists its attention kernels in ``KERNELS``. It shows nothing of speed, nor of the real kernels.
"""

import sys
from functools import partial

import torch

from snugpack.attention.kernels import card_kernels
from tests.cuda.stand_ins import OPERATORS

SIMULATOR = sys.modules.get("card")
PRETEND = {"ampere": ((8, 6), True), "windows": ((8, 6), False), "turing": ((7, 5), True)}
CARDS = list(PRETEND) if SIMULATOR else ["own"]


def plug_in(name, monkeypatch):
    if SIMULATOR is None:
        return
    capability, has_flash = PRETEND[name]

    def call(operator, *args, **options):
        if "flash" in operator and not has_flash:
            raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
        assert capability >= (8, 0) or ("flash" not in operator and args[0].dtype != torch.bfloat16)
        return OPERATORS[operator](*args, **options)

    monkeypatch.setattr(SIMULATOR.STATE, "cap", capability)
    for operator in OPERATORS:
        monkeypatch.setitem(SIMULATOR.KERNELS, getattr(torch.ops.aten, operator).default, partial(call, operator))
    card_kernels.cache_clear()


def on_cards(values):
    """Pairs of a card and a value. Pretend cards take the values in turn, since they are slow."""
    return [(CARDS[number % len(CARDS)], value) for number, value in enumerate(values)]

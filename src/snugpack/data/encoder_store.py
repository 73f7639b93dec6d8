"""An encoder's samples, tokenised once and memory-mapped."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugpack.data import store
from snugpack.data.encode import Encoder, Part
from snugpack.data.encoder_reading import EncoderReading
from snugpack.data.passages import Passage
from snugpack.errors import recording_notices, say_once
from snugpack.plan.masking import Masking
from snugpack.plan.sample import IGNORE

FORMAT = 1
"""Part of the cache key, so raise it whenever the tokenisation changes."""

_MOST_MASKED = 50_000  # samples; the count of masked tokens in a larger set is scaled up from these
_NOTHING = np.zeros(0, dtype=np.int64)


class Passages(store.Store):
    """A task sets ``masking`` or ``targets``. A sample keeps its number, and so its masks, in any selection."""

    masking: Masking | None = None
    targets: np.ndarray | None = None  # by sample number

    @property
    def numbers(self) -> np.ndarray:
        return self._rows[:, 0]

    def __getitem__(self, index: int) -> Any:
        ((tokens, types),), number = super().parts(index), int(self.numbers[index])
        return Passage(
            tokens.astype(np.int64),
            _NOTHING,
            _NOTHING,
            types=types.astype(np.int64) if types.any() else None,
            label=None if self.targets is None else np.asarray(self.targets[number]),
            row=number,
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return *super().__getstate__(), self.masking, self.targets

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:-2])
        self.masking, self.targets = state[-2:]

    def parts(self, index: int) -> list[Part]:
        """The sample with the labels of the first epoch."""
        passage = self[index]
        labels = np.full(len(passage), IGNORE)
        if self.masking is not None:
            _, at = self.masking.apply(passage.tokens, epoch=0, row=passage.row)
            labels[at] = passage.tokens[at]
        return [Part(passage.tokens, labels)]

    def totals(self) -> dict[str, int]:
        """A classifier's sample counts as one supervised token."""
        supervised = len(self)
        if self.masking is not None:
            counted = range(min(len(self), _MOST_MASKED))
            masked = sum(np.count_nonzero(self.parts(index)[0].labels != IGNORE) for index in counted)
            supervised = round(masked * len(self) / len(counted))
        return {**super().totals(), "supervised_tokens": supervised}


def load_passages(reading: EncoderReading) -> Passages:
    settings = replace(reading.data, train=None, eval=None, eval_share=0.0)
    tokenizer = Encoder(reading.tokenizer, reading.vocabulary).fingerprint()
    inputs = getattr(reading.tokenizer, "model_input_names", None)
    key = ("encoder", FORMAT, store.FORMAT, reading.source.fingerprint(), tokenizer, inputs, settings, reading.labelled)
    name = reading.source.name

    def write(folder: Path) -> None:
        with recording_notices() as notices:
            store.write_store(folder, reading.records(), lambda: {**reading.facts(), "notices": notices, "name": name})

    result = Passages(store.cached(hashlib.sha256(repr(key).encode()).hexdigest()[:32], write), reading.files)
    for notice in result.facts["notices"]:
        say_once(notice.replace(result.facts["name"], name, 1) if notice.startswith(result.facts["name"]) else notice)
    return result

"""How one layout serves a backbone's padded calls, and the trial of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from transformers import PreTrainedModel

from snugpack.attach.comparison import Trial
from snugpack.attach.layout import Layout
from snugpack.attach.model import padding_id
from snugpack.attach.packed.call import PaddedCall
from snugpack.devices import to_device
from snugpack.plan.sample import TokenPath

Forward = Callable[..., Any]

USUAL, AWKWARD = ("xxxxxxxxxx", "xxxxxx....", "xxxxxxxx.."), ("....xxxxxx", "xx...xxxx.", "....xxxxx.")
"""Masks to try, with x for a real token."""


@dataclass(frozen=True)
class Support(ABC):
    # The share of tokens that has to be saved to pay for the layout's own cost: on a CPU, and elsewhere.
    least_saving: ClassVar[tuple[float, float]] = (0.05, 0.12)

    layout: Layout

    @abstractmethod
    def paths(self, backbone: PreTrainedModel, call: PaddedCall) -> list[TokenPath]:
        """A path for each row that has a token."""

    @abstractmethod
    def run(
        self,
        backbone: PreTrainedModel,
        forward: Forward,
        call: PaddedCall,
        layout: Layout,
        paths: Sequence[TokenPath],
        budget: int | None = None,
    ) -> tuple[Any, int]:
        """The padded output, and the tokens that were computed."""


def call_error(trial: Trial, support: Support, rows: Sequence[str], **arguments: Any) -> float:
    """How far a served call is from the stock one, at real tokens and in the pooler."""
    backbone: PreTrainedModel = trial.model
    mask = np.array([[cell == "x" for cell in row] for row in rows])
    ids = np.where(mask, np.stack([trial.paths[n].tokens[:10] for n in (3, 4, 3)]), padding_id(backbone))
    arguments |= {"input_ids": to_device(ids, trial.device), "return_dict": True}
    arguments |= {"attention_mask": to_device(mask.astype(np.int64), trial.device)}
    arguments |= {"use_cache": False} if trial.causal else {}
    expected, call = trial.call(**arguments), PaddedCall(arguments, backbone.config)
    actual, _ = support.run(backbone, trial.call, call, support.layout, support.paths(backbone, call))
    pairs = [tuple(output[0][call.mask].float() for output in (actual, expected))]
    if "pooler_output" in expected and call.mask[:, 0].all():
        pairs.append((actual["pooler_output"].float(), expected["pooler_output"].float()))
    return max(trial.distance(*pair) if pair[0].shape == pair[1].shape else np.inf for pair in pairs)

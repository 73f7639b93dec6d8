"""Whether a turn is to be learnt, in the spellings of other trainers."""

import re

from snugpack.data.fields import EMPTY, Fields, as_number

_WEIGHTS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
_SPANS = ("train_detail", "training_detail")
_FLAG = re.compile(r"(^|_)(loss|train|learn|mask|ignore|supervise)")


def take_weight(fields: Fields, *, mask_hides: bool | None = None) -> int | None:
    """1, 0, or ``None`` if nothing is said.

    Some tools set ``mask`` on what is learnt and others on what is not, so ``mask_hides`` has to tell which.
    """
    row, weights = fields.row, set()
    for name in [name for name in (*_WEIGHTS, *_SPANS, "masked", "mask") if fields.values.get(name) not in EMPTY]:
        value = fields.take(name)
        if name in _SPANS:
            row.fail(f"{name} chooses spans of a turn, but a turn is learnt whole. Remove it, or give input_ids.")
        weight = as_number(value)
        if weight not in (0, 1):
            row.fail(f"{name} is {value!r:.40}, but a turn is either learnt or not. Make it 1 or 0.")
        if name == "mask" and mask_hides is None:
            row.fail('mask could mean either that a turn is learnt or that it is not. Write "weight": 1 or 0 instead.')
        weights.add(bool(weight) != (name == "masked" or (name == "mask" and mask_hides)))
    for name, value in fields.left.items():
        if isinstance(value, bool) and _FLAG.search(name):
            row.fail(f'{name} seems to say whether a turn is learnt. Write "weight": 1 or 0 instead.')
    if len(weights) > 1:
        row.fail("a message says both that it is to be learnt and that it is not. Keep one key, such as weight.")
    return int(weights.pop()) if weights else None

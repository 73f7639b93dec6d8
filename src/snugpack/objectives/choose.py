"""The objective that ``snugpack.Trainer`` uses for a model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin

from snugpack.attention.call import stock_model
from snugpack.errors import SnugpackError
from snugpack.objectives.protocol import Objective
from snugpack.objectives.text import TextObjective
from snugpack.settings.packing import Packing


def choose_objective(model: nn.Module, packing: Packing, collator: Callable[[list[Any]], Any] | None) -> Objective:
    """``collator`` is the user's own ``data_collator``, if they gave one."""
    stock = stock_model(model)
    if not isinstance(stock, GenerationMixin):
        raise SnugpackError(f"snugpack.Trainer does not train {type(stock).__name__}. Use transformers.Trainer.")
    objective = TextObjective(packing, collator=collator)
    objective.refuse_inputs_of(model)
    return objective

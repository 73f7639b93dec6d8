"""The objective that ``snugpack.Trainer`` uses for a model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin

from snugpack.attention.call import stock_model
from snugpack.errors import SnugpackError
from snugpack.objectives.classify import ClassifyObjective
from snugpack.objectives.mlm import MlmObjective
from snugpack.objectives.protocol import Objective
from snugpack.objectives.text import TextObjective
from snugpack.settings.packing import Packing


def choose_objective(model: nn.Module, packing: Packing, collator: Callable[[list[Any]], Any] | None) -> Objective:
    """``collator`` is the user's own ``data_collator``, if they gave one."""
    stock = stock_model(model)
    names = [kind.__name__ for kind in type(stock).__mro__]
    objective: TextObjective
    if any(name.endswith("ForMaskedLM") for name in names):
        objective = MlmObjective(packing, collator=collator)
    elif any(name.endswith("ForSequenceClassification") for name in names):
        objective = ClassifyObjective(packing, collator=collator)
    elif isinstance(stock, GenerationMixin):
        objective = TextObjective(packing, collator=collator)
    else:
        raise SnugpackError(f"snugpack.Trainer does not train {type(stock).__name__}. Use transformers.Trainer.")
    objective.refuse_inputs_of(model)
    return objective

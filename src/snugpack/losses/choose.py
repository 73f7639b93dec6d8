"""The loss that a stock model computes by itself, by the kind of model."""

from torch import nn
from transformers import GenerationMixin

from snugpack.attach.model import stock_model
from snugpack.losses.base import Loss
from snugpack.losses.classification import Classification
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.losses.masked import MaskedLm

_BY_CLASS_NAME: dict[str, type[Loss]] = {"ForMaskedLM": MaskedLm, "ForSequenceClassification": Classification}


def choose_loss(model: nn.Module) -> Loss | None:
    stock = stock_model(model)
    for ending, loss in _BY_CLASS_NAME.items():
        if any(kind.__name__.endswith(ending) for kind in type(stock).__mro__):
            return loss()
    return CrossEntropy() if isinstance(stock, GenerationMixin) else None

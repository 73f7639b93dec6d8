"""Which model, and which of its weights train."""

import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from snugpack.errors import SnugpackError
from snugpack.settings.values import Share

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Annotated[int, Field(ge=0, description="0 trains all weights.")] = 0
    alpha: Annotated[float, Field(gt=0, description="It scales what the LoRA learns.")] | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer of the language model but the head
    merge: bool = False
    with_base: bool = True  # whether the base joins an adapter that transformers would not load rightly alone
    weights: str | None = None  # for images: the LoRA to go on from
    dropout: Share | None = None  # none, or that of the adapter that goes on
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] | None = None  # layers that train whole
    tokens: list[str] | None = None  # whose embeddings train: the data's special tokens that the base never learnt

    def given(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Lora, name)}


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    quantize: Literal["4bit"] | None = None
    config: dict[str, Any] = field(default_factory=dict)  # replaces fields of the model's configuration
    pipeline: str | None = None  # for a single-file checkpoint: whose configurations and tokenizers to use
    cache_dir: str | None = None
    trust_remote_code: bool = False
    train_towers: bool | None = None  # on pictures: without a LoRA they train, and with one they do not
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        given = [name for name, value in self.lora.given().items() if value != []]
        if given and not self.uses_lora:
            raise SnugpackError(f"model.lora.{given[0]} needs LoRA. Set model.lora.rank, for example to 16.")

    @property
    def is_adapter(self) -> bool:
        return os.path.exists(os.path.join(os.path.expanduser(self.name), ADAPTER_CONFIG)) if self.name else False

    @property
    def uses_lora(self) -> bool:
        """Whether a run trains an adapter: a new one, or the one that ``name`` or ``lora.weights`` leads to."""
        return self.lora.rank > 0 or bool(self.lora.weights) or self.is_adapter

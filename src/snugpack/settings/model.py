"""Which model, and which of its weights train."""

from dataclasses import dataclass, field
from typing import Any, Literal

from snugpack.errors import SnugpackError


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int = 0  # 0 trains all weights
    alpha: float | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer of the language model but the head
    merge: bool = False

    def __post_init__(self) -> None:
        if self.rank < 0:
            raise SnugpackError(f"model.lora.rank={self.rank} must be 0 (train all weights) or more.")
        if not self.rank and (self.merge or self.targets or self.alpha is not None):
            raise SnugpackError(
                "model.lora.alpha, targets and merge need LoRA. Set model.lora.rank, for example to 16."
            )


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    quantize: Literal["4bit"] | None = None
    config: dict[str, Any] = field(default_factory=dict)  # replaces fields of the model's configuration
    cache_dir: str | None = None
    trust_remote_code: bool = False
    lora: Lora = field(default_factory=Lora)

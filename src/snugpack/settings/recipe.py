"""Everything that a command can be told."""

from dataclasses import dataclass, field
from typing import Any, Literal

from snugpack.errors import SnugpackError
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion, parse_size
from snugpack.settings.gist import Gist
from snugpack.settings.mlm import Mlm
from snugpack.settings.model import Model
from snugpack.settings.pack import Pack
from snugpack.settings.packing import Packing


@dataclass(frozen=True, kw_only=True)
class Dpo:
    beta: float = 0.1

    def __post_init__(self) -> None:
        if not self.beta > 0:
            raise SnugpackError(f"dpo.beta={self.beta} must be above 0.")


@dataclass(frozen=True, kw_only=True)
class Generate:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    rows: int = 5  # how many of a file's prompts to answer
    image: str | list[str] | None = None  # pictures that go with prompt
    before_and_after: int = 3  # prompts answered before and after training; 0 for none
    size: str | None = None  # of a picture, as in 512x768; the size that the model was trained at
    seed: int | None = None  # of the first picture; training.seed
    count: int = 1  # how many pictures
    negative_prompt: str = ""
    out: str | None = None  # a picture's file, or a folder for them

    def __post_init__(self) -> None:
        if self.size is not None and parse_size(self.size) is None:
            raise SnugpackError(f"generate.size={self.size} must be a width and a height, as in 512x768.")
        if not 1 <= self.count <= 1000 or not 0 <= (self.seed or 0) < 2**63:
            raise SnugpackError("generate.count must be 1 to 1,000, and generate.seed at least 0 and below 2**63.")
        if min(self.max_new_tokens, self.rows) < 1 or self.temperature < 0:
            raise SnugpackError("generate.max_new_tokens and rows must be 1 or more, and temperature 0 or more.")
        if self.before_and_after < 0:
            raise SnugpackError(f"generate.before_and_after={self.before_and_after} must be 0 or more.")


@dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    patience: int = 0  # evaluations in a row that may fail to improve on the best; 0 never stops
    threshold: float = 0.0  # the least gain that counts as improving

    def __post_init__(self) -> None:
        if self.patience < 0 or self.threshold < 0:
            raise SnugpackError("early_stopping.patience and threshold must be 0 or more.")
        if self.threshold and not self.patience:
            raise SnugpackError("early_stopping.threshold needs early_stopping.patience, for example 3.")


@dataclass(frozen=True, kw_only=True)
class Wandb:
    entity: str | None = None
    project: str | None = None
    tag: str | None = None
    group: str | None = None
    run: str | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Literal["sft", "dpo", "mlm", "classify", "gist", "diffusion"] = "sft"
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    packing: Packing = field(default_factory=Packing)
    training: dict[str, Any] = field(default_factory=dict)  # fields of transformers.TrainingArguments
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    dpo: Dpo = field(default_factory=Dpo)
    diffusion: Diffusion = field(default_factory=Diffusion)
    gist: Gist = field(default_factory=Gist)
    mlm: Mlm = field(default_factory=Mlm)
    pack: Pack = field(default_factory=Pack)
    prompt: str | None = None
    generate: Generate = field(default_factory=Generate)
    wandb: Wandb = field(default_factory=Wandb)

    def __post_init__(self) -> None:
        for_images = {
            "model.pipeline": self.model.pipeline,
            "model.lora.weights": self.model.lora.weights,
            "data.folders": self.data.folders,
            "data.regularisation": self.data.regularisation,
        }
        if self.task != "diffusion" and (key := next(filter(for_images.get, for_images), None)):
            raise SnugpackError(f"{key} is for image models. Set task=diffusion, or remove it.")

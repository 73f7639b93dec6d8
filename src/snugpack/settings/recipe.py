"""Everything that a command can be told."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from snugpack.errors import SnugpackError
from snugpack.settings.data import Data
from snugpack.settings.diffusion import Diffusion, parse_size
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.pack import Pack
from snugpack.settings.packing import Packing
from snugpack.settings.values import Count

USUAL_ANSWER = 256  # tokens


@dataclass(frozen=True, kw_only=True)
class Dpo:
    beta: PositiveFloat = 0.1


@dataclass(frozen=True, kw_only=True)
class Mlm:
    probability: Annotated[float, Field(gt=0, le=1)] = 0.15  # that a token is chosen


@dataclass(frozen=True, kw_only=True)
class Generate:
    max_new_tokens: Count | None = None  # USUAL_ANSWER, or for gist call what a whole call needs
    temperature: NonNegativeFloat = 0.0  # 0 is greedy
    rows: Count = 5  # how many of a file's prompts to answer
    image: str | list[str] | None = None  # pictures that go with prompt
    before_and_after: NonNegativeInt = 3  # prompts answered before and after training; 0 for none
    size: str | None = None  # of a picture, as in 512x768; the size that the model was trained at
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # of the first picture; training.seed
    count: Annotated[int, Field(ge=1, le=1000)] = 1  # how many pictures
    negative_prompt: str = ""
    out: str | None = None  # a picture's file, or a folder for them

    def __post_init__(self) -> None:
        if self.size is not None and parse_size(self.size) is None:
            raise SnugpackError(f"generate.size={self.size} must be a width and a height, as in 512x768.")


@dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    patience: NonNegativeInt = 0  # evaluations in a row that may fail to improve on the best; 0 never stops
    threshold: NonNegativeFloat = 0.0  # the least gain that counts as improving

    def __post_init__(self) -> None:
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
    task: str = "sft"  # a name in tasks.TASKS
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
        given = [key for key, value in for_images.items() if value]
        if given and self.task != "diffusion":
            raise SnugpackError(f"{given[0]} is for image models. Set task=diffusion, or remove it.")

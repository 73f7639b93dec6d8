"""The embeddings of the new tokens, which are all that trains, and the loss that they learn from."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from snugpack.attach.model import embedding_rows
from snugpack.data.samples import InMemory
from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.gist.learnt.lessons import MOST_ON_OFFER, Lesson
from snugpack.gist.learnt.prompts import Prompts
from snugpack.losses.cross_entropy import CrossEntropy
from snugpack.plan.offers import draw_offers
from snugpack.plan.sample import IGNORE, Sample, TokenPath
from snugpack.trainer import Trainer

ROWS = "tools_model.safetensors"
"""What a checkpoint holds in place of the model."""
_FORMAT = 1


class ToolEmbeddings(nn.Module):
    """The model's own embeddings, and from the id ``first`` on the new tokens', which begin as the tokens ``starts``.

    What is learnt is their change, in units of the embeddings' deviation, so that one rate suits any model.
    """

    start: Tensor

    def __init__(self, own: Any, first: int, starts: Sequence[int]) -> None:
        super().__init__()
        self.own, self.first, self.num_embeddings = own, first, max(own.num_embeddings, first + len(starts))
        with torch.no_grad():
            self.register_buffer("start", own(torch.tensor(starts, device=own.weight.device)).float())
            self.deviation = float(self.start.std())
            self.scale = float(self.start.norm() / own.weight[list(starts)].float().norm())  # some models have one
        self.change = nn.Parameter(torch.zeros_like(self.start))

    @property
    def weight(self) -> Tensor:
        return self.own.weight

    def forward(self, ids: Tensor) -> Tensor:
        is_new = (ids >= self.first) & (ids < self.first + len(self.start))
        old = self.own(ids.masked_fill(is_new, 0))
        new = nn.functional.embedding((ids - self.first) * is_new, self.start + self.deviation * self.change)
        return torch.where(is_new[..., None], new.to(old.dtype), old)

    def rows(self) -> Tensor:
        """Return the new rows of the embeddings' table."""
        return ((self.start + self.deviation * self.change.detach()) / self.scale).cpu()


def with_tool_embeddings(model: Any, prompts: Prompts) -> Any:
    """Freeze the model, and give it the new tokens. From then on it saves only those."""
    own, rows = model.get_input_embeddings(), embedding_rows(model)
    tables = [one for one in model.modules() if isinstance(one, nn.Embedding) and one.num_embeddings == rows]
    if any(one.weight is not own.weight for one in tables):
        raise SnugpackError(f"{type(model).__name__} looks each token up in several tables, so it can get no new ones.")
    embeddings = ToolEmbeddings(own, prompts.first_id, [token for start in prompts.starts for token in start])
    model.requires_grad_(False).set_input_embeddings(embeddings)

    def save_pretrained(folder: str | Path, **_: Any) -> None:
        save_file({"change": embeddings.change.detach().cpu()}, Path(folder, ROWS), metadata={"version": str(_FORMAT)})

    model.save_pretrained = save_pretrained
    return model


class ToolsTrainer(Trainer):
    @torch.no_grad()
    def _load_weights(self, checkpoint: Path) -> bool:
        with safe_open(checkpoint / ROWS, "pt") as stored:
            check_version(stored.metadata()["version"], _FORMAT, checkpoint / ROWS)
            self.model.get_input_embeddings().change.copy_(stored.get_tensor("change"))
        return True


class Lessons(InMemory[Lesson]):
    """``lengths`` allows for the largest offer."""

    def __init__(self, lessons: Sequence[Lesson], prompts: Prompts, room: int) -> None:
        own = np.array([len(prompts.tokens(one.messages, one.needs, learnt=True)) + len(one.answer) for one in lessons])
        super().__init__(lessons)
        self.room = max(0, room - int(own.max()))  # for the tokens of an offer
        self.lengths = own + min(self.room, sum(sorted(offered_sizes(prompts))[-MOST_ON_OFFER:]))

    def where(self, index: int) -> str:
        return f"request {index + 1}"


def offered_sizes(prompts: Prompts) -> list[int]:
    """Return each tool's tokens, with an allowance for what separates it from the next."""
    return [len(start) + 4 for start in prompts.starts]


class ToolsLoss(CrossEntropy):
    """Cross-entropy on the teacher's answers, with the tools on offer as their tokens."""

    is_stock = can_split = False

    def __init__(self, prompts: Prompts, room: int, seed: int) -> None:
        super().__init__()
        self._prompts, self._room, self._seed = prompts, room, seed

    def parse(self, row: Lesson, parser: Any) -> list[Lesson]:
        return [row]

    def samples(self, rows: Sequence[Lesson], *, epoch: int, training: bool) -> Sequence[Sample]:
        rng = random.Random(f"{self._seed} {epoch} {[row.answer for row in rows]}")
        needs, excludes = [row.needs for row in rows], [row.excludes for row in rows]
        offers = draw_offers(needs, excludes, offered_sizes(self._prompts), rng, most=MOST_ON_OFFER, room=self._room)
        return list(map(self._sample, rows, offers))

    def _sample(self, lesson: Lesson, offer: list[int]) -> Sample:
        prompt = self._prompts.tokens(lesson.messages, offer, learnt=True)
        return Sample((TokenPath.causal(prompt + lesson.answer, [IGNORE] * len(prompt) + lesson.answer),))

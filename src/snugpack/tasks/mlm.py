"""``task=mlm``: learn to fill in masked tokens."""

import numpy as np
from transformers import AutoModelForMaskedLM

from snugpack.errors import SnugpackError
from snugpack.losses.masked import MaskedLm
from snugpack.plan.masking import Masking
from snugpack.tasks.text import EncoderTask


class MlmTask(EncoderTask):
    auto = AutoModelForMaskedLM

    def loss(self) -> MaskedLm:
        recipe, tokenizer = self.recipe, self.tokenizer
        if getattr(tokenizer, "mask_token_id", None) is None:
            raise SnugpackError(f"task=mlm needs a tokenizer with a mask token, and {recipe.model.name} has none.")
        ids = np.arange(self.opened.tokenizing.vocabulary)
        ordinary = (ids < len(tokenizer)) & ~np.isin(ids, tokenizer.all_special_ids)
        masking = Masking(
            probability=recipe.mlm.probability, mask_id=tokenizer.mask_token_id, ordinary=ordinary, seed=self.args.seed
        )
        return MaskedLm(masking)

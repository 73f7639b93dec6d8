"""Which tokens a masked language model has to fill in."""

from dataclasses import dataclass

import numpy as np

from snugpack.plan.sample import Ints


@dataclass(frozen=True, kw_only=True, eq=False)
class Masking:
    """BERT's scheme: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    probability: float
    mask_id: int
    ordinary: np.ndarray  # for each id, whether it may be chosen, and drawn as a random token
    seed: int

    def apply(self, tokens: Ints, *, epoch: int, row: int) -> tuple[Ints, Ints]:
        """The tokens that the model sees, and the chosen positions: at least one, so that a short sample counts.

        The draw depends on the seed, the epoch and the row alone: not on the step, the process or a restart.
        """
        rng = np.random.default_rng([self.seed, epoch, row])
        candidates = np.flatnonzero(self.ordinary[tokens])
        draws = rng.random(len(candidates))
        at = candidates[draws <= max(self.probability, draws.min(initial=1))]
        fate, shown = rng.random(len(at)), tokens.copy()
        shown[at[fate < 0.8]] = self.mask_id
        swapped = at[fate >= 0.9]
        while len(swapped):
            shown[swapped] = rng.integers(len(self.ordinary), size=len(swapped))
            swapped = swapped[~self.ordinary[shown[swapped]]]
        return shown, at

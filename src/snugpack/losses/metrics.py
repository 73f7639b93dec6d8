"""What is logged beside a loss on tokens, from the log-probabilities that it computes anyway."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(kw_only=True)
class TokenMetrics:
    """A pass's share of each mean. Tokens weigh as they do in the loss, times ``scale``."""

    scale: float = 1.0
    like_trl: bool = False  # adds the entropy, and gives a tie to the lowest id
    sums: dict[str, Tensor] = field(default_factory=dict)

    def observe(self, logprobs: Tensor, targets: Tensor, weights: Tensor) -> None:
        if self.like_trl:
            self._add("entropy", -logprobs.exp().mul_(logprobs).nansum(-1), weights)
            right = logprobs.argmax(-1) == targets
        else:  # on a CPU the largest value is found several times sooner than its place
            right = logprobs.gather(1, targets[:, None])[:, 0] == logprobs.amax(-1)
        self._add("mean_token_accuracy", right, weights)

    def _add(self, name: str, values: Tensor, weights: Tensor) -> None:
        self.sums[name] = self.sums.get(name, 0) + (values * weights).sum() * self.scale

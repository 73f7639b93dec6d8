"""What a ``packed`` block has saved."""

from dataclasses import dataclass


@dataclass
class Savings:
    """Tokens and calls so far, in this process. A call with a cache, as in generation, is only a cached call."""

    padded: int = 0  # what the stock model would have computed
    real: int = 0
    computed: int = 0
    without_backward: int = 0  # computed tokens that did not go backward, since their gradient was zero
    calls: int = 0
    packed_calls: int = 0
    cached_calls: int = 0

    def report(self, who: str = "snugpack.packed") -> str:
        if self.calls:
            text = (
                f"{who} saved {1 - self.computed / max(1, self.padded):.0%} of the work: "
                f"it computed {self.computed:,} of {self.padded:,} tokens, "
                f"and packed {self.packed_calls:,} of {self.calls:,} calls."
            )
        else:
            text = f"{who} saved no work, since no padded batch reached it."
        if self.without_backward:
            text += f" {self.without_backward:,} of those tokens had no gradient, and did not go backward."
        if self.cached_calls:
            text += f" Calls with a cache, as in generation, are not counted ({self.cached_calls:,})."
        return text

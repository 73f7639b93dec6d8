"""What a pass costs beside its tokens, and how large one has to be."""

UNLIMITED = 1 << 40
"""The budget of a pass that may hold anything."""


def pass_cost(device: str) -> int:
    """Return the price of one more pass, in tokens: launching it, and going over the weights and their gradients.

    The price on a GPU is an estimate, and has not been measured.
    """
    return 64 if device == "cpu" else 1024


def default_budget(device: str, longest: int) -> int:
    """Return the tokens in a pass beyond which this device gets no faster, with room to share the longest sample."""
    return max(2048 if device == "cpu" else 16384, longest + longest // 4)

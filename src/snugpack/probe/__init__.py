"""Find out what a model allows, by trying it. There is no list of names.

The model is only called forward, on a few dozen tokens, so this also works on sharded and quantised models.
"""

from snugpack.probe.capabilities import Capabilities, probe

__all__ = ["Capabilities", "probe"]

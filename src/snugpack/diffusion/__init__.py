"""Training diffusion models on images of mixed sizes. Needs the ``images`` extra."""

from importlib.util import find_spec

from snugpack.errors import SnugpackError

if find_spec("diffusers") is None:
    raise SnugpackError("task=diffusion needs diffusers. In snugpack's folder, run: pip install '.[images]'")

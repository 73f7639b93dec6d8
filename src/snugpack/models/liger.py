"""Which of Liger's kernels a model can take."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from packaging.version import Version
from torch import nn
from transformers import TrainingArguments
from transformers.integrations.liger import apply_liger_kernel

from snugpack.errors import SnugpackError
from snugpack.notices import say_once

# Liger's fused losses would replace the model's forward, and logits are already computed in chunks.
LIGER_LAYERS = {"fused_linear_cross_entropy": False, "cross_entropy": False}
_OLDEST = Version("0.7.0")


def has_liger() -> bool:
    """Whether a version is installed that works."""
    if find_spec("liger_kernel") is None:
        return False
    problem = _outdated()
    if problem:
        say_once(f"{problem}, so it is not used. Upgrade it with: pip install -U liger-kernel")
    return not problem


@contextmanager
def fitted_liger(model: nn.Module, args: TrainingArguments) -> Iterator[None]:
    """Liger would put its own forward on the wrapper that PEFT has put around experts or a whole MLP."""
    before = args.liger_kernel_config
    if args.use_liger_kernel:
        problem = _outdated()
        if problem:
            raise SnugpackError(f"{problem}. Run pip install -U liger-kernel, or set use_liger_kernel to false.")
        if any(map(_wraps_mlp, model.modules())):
            args.liger_kernel_config = {**(before or {}), "swiglu": False, "geglu": False}
    try:
        yield
    finally:
        args.liger_kernel_config = before


def apply_liger(model: nn.Module, args: TrainingArguments) -> None:
    """As a trainer does when it starts."""
    if not args.use_liger_kernel:
        return
    with fitted_liger(model, args):
        try:
            apply_liger_kernel(model, args.liger_kernel_config)
        except ImportError as error:
            raise SnugpackError(f"training.use_liger_kernel: {error}") from None


def _outdated() -> str | None:
    try:
        installed = Version(version("liger_kernel"))
    except PackageNotFoundError:
        return None
    return f"Liger {installed} does not work with this transformers ({_OLDEST} does)" if installed < _OLDEST else None


def _wraps_mlp(module: nn.Module) -> bool:
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return hasattr(inner, "down_proj")

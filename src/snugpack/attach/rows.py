"""The rows layout: the stock model runs on padded rows, but its token-wise modules get only the distinct tokens.

In a causal model, equal prefixes have equal states in every layer, whatever mixes the tokens. So an MLP, a block of
experts or a projection can compute each of them once, and its output is then copied to every row.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from snugpack.attach.layout import Attachment, PaddedLayout
from snugpack.attach.mixers import Mixers
from snugpack.attach.model import replaced
from snugpack.attach.selection import Selection
from snugpack.plan.batches import Forest, SharedRows, build_shared_rows
from snugpack.plan.cuts import Cut, cut_rows
from snugpack.plan.sample import TokenPath

# In distinct tokens: what a padded cell costs in the modules that still see it, and what one more pass costs.
_CELL_COST, _PASS_COST = 0.3, {"cpu": 64, "other": 1024}


@dataclass(frozen=True, kw_only=True)
class RowsLayout(PaddedLayout):
    """The budget counts padded cells, since those are what memory follows in the worst case."""

    name: ClassVar[str] = "rows"
    packs: ClassVar[bool] = True

    tokenwise: frozenset[nn.Module] = frozenset()
    mixers: Mixers = field(default_factory=Mixers)

    @property
    def shares(self) -> bool:
        return self.mode in ("auto", "tree") and not self.every_token

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        if not self.shares:
            return super().cut(paths, budget, micro_batch)
        return cut_rows(paths, budget, cell_cost=_CELL_COST, pass_cost=_PASS_COST.get(self.device, _PASS_COST["other"]))

    def build(self, paths: Sequence[TokenPath], share: bool) -> SharedRows:
        return build_shared_rows(paths, self.pad_id, share=share)

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        """With any padding, each token-wise module keeps a copy of its input."""
        paths = super().worst_paths(size, longest, vocabulary)
        return [*paths[:-1], paths[-1].take(slice(-1))] if len(paths) > 1 and len(paths[-1]) > 1 else paths

    def attachment(self, batch: SharedRows) -> Attachment:
        return self.selecting(Selection(batch.tokens.shape, batch.distinct, batch.copies), batch.forest)

    def selecting(self, selection: Selection, forest: Forest) -> Attachment:
        """The attachment for cells whose distinct tokens are those of ``forest``."""
        along_branches = self.mixers.attachment(forest, selection)

        @contextmanager
        def attach(model: nn.Module) -> Iterator[None]:
            with ExitStack() as stack:
                if selection.count < selection.cells:
                    stack.enter_context(along_branches(model))
                    for module in (module for module in model.modules() if module in self.tokenwise):
                        if not isinstance(module.forward, _OnDistinct):  # as it is when a checkpointed layer first runs
                            stack.enter_context(replaced(module, "forward", _OnDistinct(module.forward, selection)))
                yield

        return attach


class _OnDistinct:
    def __init__(self, forward: Callable[..., Any], selection: Selection) -> None:
        self.forward, self.selection = forward, selection

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        selection = self.selection
        if not takes_tokens(selection, args, kwargs):
            return self.forward(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, selection.select, (args, kwargs))
        return tree_map_only(Tensor, selection.spread, self.forward(*args, **kwargs))


def takes_tokens(selection: Selection, args: Any, kwargs: Any) -> bool:
    """Whether every tensor in a call has an entry for each cell, and some are not whole numbers."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return all(map(selection.holds, tensors)) and any(tensor.is_floating_point() for tensor in tensors)

"""The forest layout: a pass is one row, and attention goes over its runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
from torch import nn

from snugpack.attach.attention import RunsAttachment
from snugpack.attention.kept import Kept, Seen
from snugpack.attention.kernels import Kernel
from snugpack.attention.rule import Unpackable
from snugpack.attention.runs import Runs
from snugpack.attention.varlen import ROWS_PER_TOKEN, TILE
from snugpack.devices import to_device
from snugpack.layouts.base import Layout
from snugpack.layouts.call import PaddedCall
from snugpack.layouts.outputs import padded_output
from snugpack.layouts.rotary import scales_by_length, unscaled_length
from snugpack.plan.batches import Batch, Forest, build_forest
from snugpack.plan.bins import fewest_bins
from snugpack.plan.cuts import Cut, cut_flat, cut_tree
from snugpack.plan.planner import Pass
from snugpack.plan.prefixes import find_prefixes
from snugpack.plan.sample import KEY, POSITION, TokenPath
from snugpack.plan.worst import branch, twin, unrelated_paths


@dataclass(frozen=True, kw_only=True)
class ForestLayout(Layout):
    """Under ``mode=off`` each path has a pass to itself, which is for losses that cannot do without masks."""

    name: ClassVar[str] = "forest"

    counts_after: int | None = None  # RoBERTa numbers positions from after its pad token, and skips that token
    varlen: tuple[Kernel, ...] = ()  # the card's kernels that have passed the probe
    # For padded calls: what the model counts when it numbers positions by itself. None: only right padding is served.
    counts: Literal["columns", "mask", "tokens"] | None = "columns"
    relative: bool = False  # whether the model cannot tell when all of a row's positions are shifted
    # For one pass: the kept prefixes that it sees, and where its own keys and values go if it is one.
    earlier: tuple[Seen, ...] = ()
    keep: Kept | None = None

    def cost(self, paths: Sequence[TokenPath]) -> int:
        return find_prefixes(paths).cost() if self.shares else sum(map(len, paths))

    def cut(self, paths: Sequence[TokenPath], budget: int, micro_batch: int | None = None) -> list[Cut]:
        if self.call is not None and (self.call.is_noisy or scales_by_length(self.call.config)):
            return [Cut(list(range(len(paths))), self.cost(paths), self.shares)]  # these depend on the whole call
        if self.mode == "off":
            return [Cut([index], len(path)) for index, path in enumerate(paths)]
        if not self.shares:
            return cut_flat(paths, budget)
        # On CUDA a flat pass needs no gather at all, which is worth about a tenth of the step.
        worth = 0.12 if self.device == "cuda" else 0.005
        return cut_tree(paths, budget, least_saving=0.0 if self.mode == "tree" else worth)

    def group(self, samples: Sequence[Sequence[TokenPath]], budget: int, micro_batch: int | None) -> list[list[int]]:
        return fewest_bins([self.cost(paths) for paths in samples], budget)

    def build(self, paths: Sequence[TokenPath], share: bool) -> Forest:
        if self.counts_after is not None:
            paths = [
                replace(path, columns={"position_ids": count_after(path.tokens, self.counts_after), **path.columns})
                for path in paths
            ]
        return build_forest(paths, share=share)

    def worst_lengths(self, size: int, longest: int) -> list[int]:
        rows, rest = divmod(max(size, longest), longest)
        return [longest] * rows + ([rest] if rest else [])

    def worst_paths(self, size: int, longest: int, vocabulary: int) -> list[TokenPath]:
        """Return the longest paths, and enough short runs to fill an attention kernel's call with keys and workspace.

        In a tree, each token of the long paths also has two predictions.
        """
        short = max(0, min(2 * ROWS_PER_TOKEN * size // TILE, size - longest))
        lengths = self.worst_lengths(size - short, longest)
        if not self.shares:
            return unrelated_paths(lengths + [1] * short, vocabulary, self.causal)
        paths = unrelated_paths(lengths, vocabulary, self.causal)
        branches = [branch(paths[0], min(TILE, longest) - 1, number) for number in range(short)]
        return [*paths, *map(twin, paths), *branches]

    def _arrays(self, batch: Forest) -> dict[str, np.ndarray]:
        # Runs keep samples apart. Given a mask, transformers does not try to, and shows each layer's bare rule.
        row = {"input_ids": batch.tokens, "attention_mask": np.ones_like(batch.tokens), "position_ids": batch.positions}
        return {name: values[None] for name, values in (row | batch.columns).items()}

    def attachment(self, batch: Forest) -> RunsAttachment:
        return RunsAttachment(Runs(batch, causal=self.causal, varlen=self.varlen, earlier=self.earlier, keep=self.keep))

    def attached(
        self, model: nn.Module, batch: Batch, paths: Sequence[TokenPath], *, backward_later: bool = False
    ) -> AbstractContextManager[None]:
        attachment = super().attached(model, batch, paths, backward_later=backward_later)
        if self.call is not None and self.call.is_noisy:
            return _with_padded_noise(attachment, self.call, batch)
        return attachment

    def for_call(self, call: PaddedCall) -> tuple[Layout, list[TokenPath]]:
        mask, columns = call.mask, dict(call.columns)
        cells = np.broadcast_to(np.arange(mask.shape[1]), mask.shape)
        firsts = mask.argmax(-1)[:, None]
        if "position_ids" not in columns and (self.counts == "tokens" or not call.right_padded):
            columns["position_ids"] = self._own_positions(call, cells)
        # Rotary scaling may begin above a certain length, and then follows the highest position of the call.
        positions = columns.get("position_ids", cells)
        if positions.max() < unscaled_length(call.config):
            if self.relative and "position_ids" in columns:
                columns["position_ids"] = positions - np.take_along_axis(positions, firsts, -1)
        elif positions[mask].max() < positions.max() and scales_by_length(call.config):
            raise Unpackable("its rotary scaling follows the length of the padding")
        if (mask & (cells - firsts != mask.cumsum(-1) - 1)).any():  # windows count the holes in a mask
            columns[POSITION] = cells - firsts
        return replace(self, call=call), call.paths(columns, mask)

    def padded_output(self, passes: Sequence[Pass], outputs: Sequence[Any]) -> Any:
        assert self.call is not None
        sizes, places = list[int](), dict[int, np.ndarray]()
        for one_pass in passes:
            assert isinstance(one_pass.batch, Forest)
            for number, own in zip(one_pass.numbers, one_pass.batch.places, strict=True):
                places[number] = own + sum(sizes)
            sizes.append(len(one_pass.batch.key_positions))  # the outputs of kept tokens follow a pass's own
        index = np.zeros(self.call.mask.shape, dtype=np.int64)  # padding shows some token's values
        index[self.call.mask] = np.concatenate([places[number] for number in sorted(places)])
        return padded_output(self.call, outputs, sizes, index)

    def _call_inputs(self, call: PaddedCall, batch: Forest, paths: Sequence[TokenPath]) -> dict[str, Any]:
        inputs = call.options | self.token_inputs(batch, call.device)
        if call.pictures is not None:
            inputs |= call.pictures.of_forest(batch, paths, call.device)
        if call.embeddings is not None:
            inputs["inputs_embeds"] = call.embeddings.flatten(0, 1)[to_device(batch.columns[KEY], call.device)][None]
            del inputs["input_ids"]
        return inputs

    def _own_positions(self, call: PaddedCall, cells: np.ndarray) -> np.ndarray:
        """Return the positions that the model would give the call's cells by itself."""
        if self.counts is None:
            raise Unpackable("it numbers positions in a way of its own where padding is not at the end of a row")
        if self.counts == "tokens":
            pad_id = call.config.get_text_config().pad_token_id
            return cells + pad_id + 1 if call.input_ids is None else count_after(call.tokens, pad_id)
        return cells if self.counts == "columns" else call.mask.cumsum(-1) - 1


def count_after(tokens: np.ndarray, pad_id: int) -> np.ndarray:
    counted = tokens != pad_id
    return pad_id + counted.cumsum(-1) * counted


@contextmanager
def _with_padded_noise(attachment: AbstractContextManager[None], call: PaddedCall, batch: Batch) -> Iterator[None]:
    """NEFTune's noise depends on the padded shape, so it is drawn in that."""
    if "token_type_ids" in call.columns and not hasattr(call.config, "type_vocab_size"):
        raise Unpackable("NEFTune would also add noise to its token types")
    embeddings, cells = call.backbone.get_input_embeddings(), to_device(batch.columns[KEY], call.device)
    with (
        attachment,
        embeddings.register_forward_pre_hook(lambda *_: (call.input_ids,), prepend=True),
        embeddings.register_forward_hook(lambda _, args, out: out.flatten(0, 1)[cells][None]),
    ):
        yield

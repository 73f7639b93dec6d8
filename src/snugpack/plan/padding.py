"""Padding that came with a row. It is left out wherever the stock model's result does not depend on it."""

from dataclasses import replace

import numpy as np

from snugpack.plan.sample import IGNORE, PADDING, TokenPath


def real_span(path: TokenPath) -> slice:
    """Return the cells from the first real token to the last."""
    real = np.flatnonzero(path.column(PADDING) == 0)
    return slice(int(real[0]), int(real[-1]) + 1) if len(real) else slice(0, 0)


def has_gaps(path: TokenPath) -> bool:
    return bool(path.column(PADDING)[real_span(path)].any())


def needs_padding(path: TokenPath) -> bool:
    """Whether any model's result would change without it: a label is predicted from padding, or it lies in a gap."""
    return has_gaps(path) or bool(path.column(PADDING)[path.at].any())


def without_padding(path: TokenPath) -> TokenPath:
    """Return the real tokens. The first cell after them stays if the last one predicts its label, such as an end."""
    if PADDING not in path.columns:
        return path
    span = real_span(path)
    ends_in_label = path.shift and 0 < span.stop < len(path.labels) and path.labels[span.stop] != IGNORE
    real = path.take(slice(span.start, span.stop + bool(ends_in_label)))
    unused = (PADDING, "position_ids")
    return replace(real, columns={name: values for name, values in real.columns.items() if name not in unused})

"""Several sources in one epoch, each as often as its weight says."""

from typing import Any

import numpy as np

from snugpack.data.store import Store
from snugpack.settings.data import Data


def mixed(rows: Store, data: Data, seed: int) -> tuple[Store, list[dict[str, Any]]]:
    """Return an epoch's rows, and figures for each source. The rows carry their source's name as the extra ``source``.

    At a weight of 2.25, every row of a source comes twice, and a random quarter of them a third time.
    """
    if not rows.source_names:
        return rows, []
    places, weights = rows.source_places(), data.source_weights()
    times = np.zeros(len(rows), dtype=np.int64)
    for place, name in enumerate(rows.source_names):
        own = np.random.default_rng([seed, place]).permutation(np.flatnonzero(places == place))
        if len(own):
            whole, extra = divmod(max(1, round(weights[name] * len(own))), len(own))
            times[own] = whole + (np.arange(len(own)) < extra)
    chosen = np.repeat(np.arange(len(rows)), times)
    epoch = rows.select(chosen)
    epoch.extras["source"] = np.array(rows.source_names, dtype=object)[places[chosen]]
    everything, figures = max(1, epoch.totals()["supervised_tokens"]), []
    for place, name in enumerate(rows.source_names):
        totals = epoch.select(np.flatnonzero(places[chosen] == place)).totals()
        distinct = rows.select(np.flatnonzero(places == place)).totals()["samples"]
        share = {"share_of_supervised_tokens": totals["supervised_tokens"] / everything}
        figures.append({"name": name, "weight": weights[name], "samples_read": distinct, **totals, **share})
    return epoch, figures

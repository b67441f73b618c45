"""ArviZ's Pareto k, made safe for equal, tied and failed weights."""

import numpy as np

from jaxsamp.core.extras import require

# ArviZ fits the top fifth of a small sample, and needs five weights there.
_FEWEST = 25


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of a generalised Pareto fit to the largest weights."""
    stats = require("arviz_stats.base", "diagnostics").array_stats
    live = np.sort(log_weights[log_weights > -np.inf])
    if len(live) < _FEWEST:
        return np.inf
    if live[-5] == live[-1]:  # many weights share the top, so there is no tail
        return 0.0
    # The fit divides by zero at ties, so each run of them is spread down to the value below.
    levels, counts = np.unique(live, return_counts=True)
    ranks, lowest = np.cumsum(np.r_[0, counts]), levels[0] - 1e-6
    untied = np.interp(np.arange(1, len(live) + 1), ranks, np.r_[lowest, levels])
    with np.errstate(all="ignore"):
        k = float(stats.psislw(-untied)[1])
    return np.inf if np.isnan(k) else k

"""ArviZ's Pareto k, made safe for equal, tied and failed weights."""

import numpy as np

from jaxsamp.core.extras import require
from jaxsamp.weights.errors import MILD_WEIGHT

# ArviZ fits the top fifth of a small sample, and needs five weights there.
_FEWEST = 25


def pareto_k(log_weights: np.ndarray, families: np.ndarray) -> float:
    """The shape of a generalised Pareto fit to the largest weights of the families."""
    stats = require("arviz_stats.base", "diagnostics").array_stats
    totals = np.full(len(log_weights), -np.inf)
    np.logaddexp.at(totals, families, log_weights - log_weights.max())
    live = totals[totals > -np.inf]
    if len(live) < _FEWEST:
        return np.inf
    levels, counts = np.unique(live, return_counts=True)
    # A shared top is a bound if it is a sample in itself, or is not far above the other weights.
    is_mild = MILD_WEIGHT * np.exp(live - levels[-1]).mean() >= 1
    if counts[-1] >= (5 if is_mild else _FEWEST):
        return 0.0
    # The fit divides by zero at ties, so each run of them is spread down to the value below.
    ranks, lowest = np.cumsum(np.r_[0, counts]), levels[0] - 1e-6
    untied = np.interp(np.arange(1, len(live) + 1), ranks, np.r_[lowest, levels])
    with np.errstate(all="ignore"):
        k = float(stats.psislw(-untied)[1])
    return np.inf if np.isnan(k) else k

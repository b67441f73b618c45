"""Exact answers in float64 and a test of fit, for the test suite and the accelerator's checks."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import stats


def kalman(
    ys: Any, move: Any, noise: Any, look: Any, error: Any, mean: Any, cov: Any, inputs: Any = None
) -> SimpleNamespace:
    """The Kalman filter and smoother of x' = move x + u + N(0, noise), y = look x + N(0, error)."""
    move, noise, look, error, cov = (np.atleast_2d(m) for m in (move, noise, look, error, cov))
    mean, ys = np.atleast_1d(mean).astype(float), np.asarray(ys, float).reshape(len(ys), -1)
    steps, filtered, predicted = [], [(mean, cov)], []
    for t, y in enumerate(ys):
        mean = move @ mean + (0 if inputs is None else inputs[t])
        cov = move @ cov @ move.T + noise
        predicted.append((mean, cov))
        seen = ~np.isnan(y)
        steps.append(0.0)
        if seen.any():
            spread = look[seen] @ cov @ look[seen].T + error[np.ix_(seen, seen)]
            steps[-1] = stats.multivariate_normal.logpdf(y[seen], look[seen] @ mean, spread)
            gain = cov @ look[seen].T @ np.linalg.inv(spread)
            mean, cov = mean + gain @ (y[seen] - look[seen] @ mean), cov - gain @ spread @ gain.T
        filtered.append((mean, cov))
    smoothed = [filtered[-1]]
    for (m, c), (ahead, ahead_cov) in zip(filtered[-2::-1], predicted[::-1], strict=True):
        gain = c @ move.T @ np.linalg.pinv(ahead_cov)
        later, later_cov = smoothed[0]
        smoothed.insert(
            0, (m + gain @ (later - ahead), c + gain @ (later_cov - ahead_cov) @ gain.T)
        )

    def moments(pairs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        return np.squeeze([m for m, _ in pairs]), np.squeeze([np.diag(c) for _, c in pairs])

    return SimpleNamespace(
        log_likelihood=sum(steps),
        steps=np.array(steps),
        filtered=moments(filtered[1:]),
        smoothed=moments(smoothed[1:]),
        initial=moments(smoothed[:1]),
    )


def slope(fn: Callable[[Any], Any], at: Any, step: float = 1e-5) -> Any:
    """A central difference."""
    return (fn(at + step) - fn(at - step)) / (2 * step)


def assert_follows(draws: Any, distribution: Any) -> None:
    """Independent draws pass a goodness-of-fit test against a frozen SciPy distribution."""
    draws = np.asarray(draws).ravel()
    if hasattr(distribution, "pmf"):
        p = _chi_squared_p(draws, distribution)
    else:
        p = stats.kstest(draws.astype(float), distribution.cdf).pvalue
    assert p > 1e-4, f"the draws do not follow their distribution (p = {p:.1g})"


def _chi_squared_p(draws: np.ndarray, distribution: Any) -> float:
    levels = np.concatenate([[1e-4, 1e-3], np.linspace(0.01, 0.99, 60), [0.999, 0.9999]])
    edges = np.unique(distribution.ppf(levels))
    edges = edges[distribution.sf(edges) > 1e-5]
    expected = len(draws) * np.diff(np.concatenate([[0], distribution.cdf(edges), [1]]))
    seen = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    return stats.chisquare(seen, expected).pvalue

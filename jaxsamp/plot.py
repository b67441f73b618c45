"""Pictures of results, on matplotlib. Each function takes an `ax`, or makes one, and returns it.

For chains, use `to_arviz()` and ArviZ's plots.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsamp.core.extras import require
from jaxsamp.core.status import Status, check, hard_failure, require_one
from jaxsamp.core.trees import PyTree, first_row, flatten, scalar_names
from jaxsamp.weights.sample import WeightedSample

__all__ = ["ess", "profile", "states", "trace", "weighted_sample"]

Pick = Callable[[PyTree], Any]


def states(
    result: Any, *, component: Pick | None = None, times: Any = None, ax: Any = None, **style: Any
) -> Any:
    """A filter's or a smoother's mean, with a band of two sds on either side.

    For a filter, a darker band spans two Monte Carlo errors of the mean, or the whole of the first
    band if it is wider. A dotted line marks the row at which a run failed or lost track.

    Args:
        result: from `particle_filter` or `smooth`.
        component: picks one number from a state, as in `lambda x: x["position"][0]`.
        times: the position of each row on the horizontal axis; 1, 2, ... by default.
        ax: where to draw.
        **style: for matplotlib's `plot`.
    """
    require_one(result)
    mean, variance = (_column(x, component) for x in (result.mean, result.variance))
    times, ax = _times(times, mean), _axes(ax)
    (line,) = ax.plot(times, mean, **style)
    spread = 2 * np.sqrt(variance)
    ax.fill_between(times, mean - spread, mean + spread, color=line.get_color(), alpha=0.2, lw=0)
    if hasattr(result, "mean_error"):
        error = np.minimum(2 * _column(result.mean_error, component), spread)
        ax.fill_between(times, mean - error, mean + error, color=line.get_color(), alpha=0.45, lw=0)
    _mark_failure(result, times, ax)
    ax.set_ylabel("state")
    return ax


def ess(result: Any, *, times: Any = None, ax: Any = None, **style: Any) -> Any:
    """A filter's ESS as a share of its particles, under its log-likelihood and error."""
    require_one(result)
    shares, ax = np.asarray(result.ess) / len(result.final.particles.log_weights), _axes(ax)
    times = _times(times, shares)
    ax.plot(times, shares, **style)
    _mark_failure(result, times, ax)
    title = f"log-likelihood {result.log_likelihood:.2f} ± {result.log_likelihood_error:.2g}"
    ax.set(ylabel="ESS / particles", ylim=(0, 1.05), title=title)
    return ax


def weighted_sample(
    sample: Any,
    log_density: Callable[[Any], Any] | None = None,
    *,
    component: Pick | None = None,
    bins: int = 60,
    ax: Any = None,
    **style: Any,
) -> Any:
    """A histogram of a weighted sample, against its target.

    Args:
        sample: a `WeightedSample`, or plain draws.
        log_density: of the number that is drawn. It need not be normalised.
        component: picks one number from a sample.
        bins: how many bars span the central 99.8% of the weight.
        ax: where to draw.
        **style: for matplotlib's `hist`.
    """
    sample = sample if isinstance(sample, WeightedSample) else WeightedSample(sample)
    require_one(sample)
    if hard_failure(sample.status):
        check(sample)
    values, ax = _column(sample.samples, component), _axes(ax)
    span = np.asarray(WeightedSample(values, sample.log_weights).quantile([0.001, 0.999]), float)
    style = {"alpha": 0.5, "label": "sample"} | style
    ax.hist(
        values, bins, range=tuple(span), weights=np.asarray(sample.weights), density=True, **style
    )
    if log_density is not None:
        grid = np.linspace(span[0], span[1], 400)
        logs = np.asarray(jax.vmap(log_density)(grid), float)
        heights = np.exp(logs - logs.max())
        ax.plot(grid, heights / np.trapezoid(heights, grid), color="black", label="target")
        ax.legend()
    ax.set_ylabel("density")
    return ax


def trace(fit: Any, *, objective: bool = False, ax: Any = None, **style: Any) -> Any:
    """A fit's parameters at each step, or its objective."""
    require_one(fit)
    ax, taken = _axes(ax), slice(int(fit.num_steps) + 1 if hasattr(fit, "num_steps") else None)
    if objective:
        ax.plot(fit.trace.objective[taken], **style)
    else:
        columns = np.asarray(jax.vmap(flatten)(fit.trace.params))[taken].T
        for name, column in zip(scalar_names(first_row(fit.trace.params)), columns, strict=True):
            ax.plot(column, **({"label": name} | style))
        if len(ax.lines) <= 12:
            ax.legend()
    ax.set(xlabel="step", ylabel="objective" if objective else "parameter")
    return ax


def profile(result: Any, *, level: float = 0.95, ax: Any = None, **style: Any) -> Any:
    """A profile likelihood's points, their smooth, and its confidence interval.

    A cross marks a point whose fit had not settled.
    """
    curve, ends, ax = result.smoothed(), result.interval(level), _axes(ax)
    (line,) = ax.plot(curve.values, curve.log_likelihood, **style)
    xs, ys, errors, codes = map(
        np.asarray,
        (result.values, result.log_likelihood, result.log_likelihood_error, result.status),
    )
    for shown, marker in ((codes == 0, "o"), ((codes != 0) & np.isfinite(ys), "x")):
        ax.errorbar(xs[shown], ys[shown], 2 * errors[shown], fmt=marker, color=line.get_color())
    ax.axhline(curve.cutoff(level), color="grey", linestyle=":")
    ax.axvspan(*np.clip(ends, *curve.values[[0, -1]]), color=line.get_color(), alpha=0.12, lw=0)
    title = f"{100 * level:g}% interval: {ends[0]:.3g} to {ends[1]:.3g}"
    ax.set(xlabel=result.name, ylabel="profile log-likelihood", title=title)
    return ax


def _mark_failure(result: Any, times: Any, ax: Any) -> None:
    if (row := int(result.failed_step)) >= 0:
        label = Status(int(result.status)).name
        ax.axvline(np.asarray(times)[row], color="red", linestyle=":", label=label)


def _axes(ax: Any) -> Any:
    return require("matplotlib.pyplot", "plot").subplots()[1] if ax is None else ax


def _times(times: Any, rows: np.ndarray) -> Any:
    return np.arange(1, len(rows) + 1) if times is None else times


def _column(rows: PyTree, component: Pick | None) -> np.ndarray:
    leaves = jax.tree.leaves(rows if component is None else jax.vmap(component)(rows))
    if len(leaves) != 1 or leaves[0].size != len(leaves[0]):
        raise ValueError(
            "There is more than one number to draw. Pick one, as in component=lambda x: x[0]."
        )
    return np.asarray(leaves[0]).ravel()

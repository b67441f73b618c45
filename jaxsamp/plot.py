"""Pictures of results, on matplotlib. Each function takes an `ax`, or makes one, and returns it.

For chains, use `to_arviz()` and ArviZ's plots.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.scipy.special import ndtri

from jaxsamp.core.arrays import as_count, as_rows
from jaxsamp.core.extras import require
from jaxsamp.core.status import Status, check, hard_failure, require_one
from jaxsamp.core.trees import PyTree, first_row, flatten, scalar_names, with_nans
from jaxsamp.weights.sample import WeightedSample

__all__ = [
    "ess",
    "forecast",
    "pit",
    "pit_autocorrelation",
    "profile",
    "simulations",
    "states",
    "trace",
    "weighted_sample",
]

Pick = Callable[[PyTree], Any]

_DATA = {"color": "black", "marker": ".", "markersize": 4, "lw": 0.8, "label": "data"}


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
    _label_rows("state", ax)
    return ax


def ess(result: Any, *, times: Any = None, ax: Any = None, **style: Any) -> Any:
    """A filter's ESS as a share of its particles, under its log-likelihood and error."""
    require_one(result)
    shares, ax = np.asarray(result.ess) / len(result.final.particles.log_weights), _axes(ax)
    times = _times(times, shares)
    ax.plot(times, shares, **style)
    _mark_failure(result, times, ax)
    title = f"log-likelihood {result.log_likelihood:.2f} ± {result.log_likelihood_error:.2g}"
    _label_rows("ESS / particles", ax)
    ax.set(ylim=(0, 1.05), title=title)
    return ax


def forecast(
    result: Any,
    observations: PyTree = None,
    *,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    component: Pick | None = None,
    times: Any = None,
    ax: Any = None,
    **style: Any,
) -> Any:
    """The median of a forecast's observations, in a fan of central intervals, after the data.

    Args:
        result: from `js.forecast`.
        observations: the rows that came before, or the last few of them.
        levels: the probability that each interval holds.
        component: picks one number from an observation.
        times: a position for each row of the data and then of the forecast. Evenly spaced times or
            dates may stop where the data do.
        ax: where to draw.
        **style: for matplotlib's `plot`.
    """
    widths, ax = np.sort(levels)[::-1], _axes(ax)
    found = result.quantiles([0.5, *(1 - widths) / 2, *(1 + widths) / 2])
    median, *edges = _columns(jax.tree.map(lambda x: x.swapaxes(0, 1), found), component)
    data = np.zeros(0) if observations is None else _data(observations, component)
    times = _times(times, np.append(data, median))
    if len(times) == len(data):
        times = _continued(times, len(median))
    past, future = np.split(np.asarray(times), [len(data)])
    if len(data):
        ax.plot(past, data, **_DATA)
    (line,) = ax.plot(future, median, **({"label": "median", "marker": "."} | style))
    for i, width in enumerate(widths):
        shade = {"color": line.get_color(), "alpha": 0.12 * (i + 1), "label": f"{100 * width:g}%"}
        ax.fill_between(future, edges[i], edges[len(widths) + i], lw=0, **shade)
    _mark_failure(result, future, ax)
    _label_rows("observation", ax)
    ax.legend()
    return ax


def pit(
    result: Any, *, component: Pick | None = None, bins: int = 10, ax: Any = None, **style: Any
) -> Any:
    """A histogram of the PIT from `one_step_ahead`, which is flat for the true model.

    About 19 in 20 of its bars then end in the grey band. A U says that the predictions are too
    narrow, a hump that they are too wide, and a slope that they are biased.
    """
    values, ax = _pit(result, component), _axes(ax)
    values = values[~np.isnan(values)]
    ax.hist(values, bins, range=(0, 1), density=True, **({"rwidth": 0.92, "alpha": 0.7} | style))
    _mark_chance(1, np.sqrt((bins - 1) / len(values)), ax)
    ax.set(xlabel="PIT", ylabel="density", xlim=(0, 1), ylim=(0, None))
    return ax


def pit_autocorrelation(
    result: Any,
    *,
    component: Pick | None = None,
    num_lags: int = 20,
    squared: bool = False,
    ax: Any = None,
    **style: Any,
) -> Any:
    """The autocorrelation of the PIT's normal scores, which is zero for the true model.

    About 19 in 20 of its bars then end in the grey band. That of the scores shows dynamics which
    the model misses in the level, and that of the `squared` scores those in the spread.
    """
    scores, ax = np.asarray(ndtri(_pit(result, component))) ** (2 if squared else 1), _axes(ax)
    count = np.isfinite(scores).sum()
    scores = np.nan_to_num(scores - np.nanmean(scores))
    lags = np.arange(1, min(as_count(num_lags, "num_lags") + 1, len(scores)))
    heights = [scores[lag:] @ scores[:-lag] / (scores @ scores) for lag in lags]
    ax.bar(lags, heights, **({"width": 0.5} | style))
    _mark_chance(0, 1 / np.sqrt(count), ax)
    ax.locator_params("x", integer=True)
    ax.set(xlabel="lag", ylabel=f"autocorrelation of {'squared ' if squared else ''}PIT scores")
    return ax


def simulations(
    result: Any,
    observations: PyTree,
    *,
    component: Pick | None = None,
    times: Any = None,
    ax: Any = None,
    **style: Any,
) -> Any:
    """Simulated series behind the data, which should look like one of them.

    Args:
        result: from `simulate`, or a batch of them from `map_runs`.
        observations: the data.
        component: picks one number from an observation.
        times: the position of each row on the horizontal axis; 1, 2, ... by default.
        ax: where to draw.
        **style: for matplotlib's `plot`.
    """
    rank, data, ax = np.ndim(result.status), _data(observations, component), _axes(ax)
    series = _columns(
        jax.tree.map(lambda x: x.reshape(-1, *x.shape[rank:]), result.observations), component
    )
    if (found := series.shape[1]) != len(data):
        raise ValueError(f"The simulations have {found} rows, and the data {len(data)}.")
    style = {"color": "C0", "alpha": max(len(series) ** -0.4, 0.1), "lw": 0.8} | style
    times, label = _times(times, data), style.pop("label", "simulations")
    ax.plot(times, series.T, **style)[0].set_label(label)
    ax.plot(times, data, **_DATA)
    _label_rows("observation", ax)
    ax.legend()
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


def _mark_chance(centre: float, sd: float, ax: Any) -> None:
    ax.axhspan(centre - 1.96 * sd, centre + 1.96 * sd, color="grey", alpha=0.25, lw=0, zorder=0)
    ax.axhline(centre, color="black", lw=0.8)


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _pit(result: Any, component: Pick | None) -> np.ndarray:
    require_one(result)
    if hard_failure(result.status):
        check(result)
    return _column(result.pit, component)


def _data(observations: PyTree, component: Pick | None) -> np.ndarray:
    return _column(as_rows(observations, "observations"), component)


def _continued(times: Any, count: int) -> np.ndarray:
    """Evenly spaced times, with so many more."""
    if hasattr(times, "tz"):  # pandas' dates: months and business days are even on a calendar
        pandas = require("pandas", "pandas")
        if step := times.freq or pandas.DatetimeIndex(times, freq="infer").freq:
            return np.asarray(pandas.date_range(times[0], periods=len(times) + count, freq=step))
    steps = np.diff(times := np.asarray(times))
    if not len(steps) or not np.allclose((steps / steps[0]).astype(float), 1, 1e-3):
        raise ValueError("times are uneven, so give those of the forecast's rows too.")
    return np.append(times, times[-1] + steps[-1] * np.arange(1, count + 1))


def _columns(batch: PyTree, component: Pick | None) -> np.ndarray:
    """`_column` for leaves with axes (series, row, ...)."""
    flat = _column(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch), component)
    return flat.reshape(len(jax.tree.leaves(batch)[0]), -1)


def _times(times: Any, rows: np.ndarray) -> Any:
    times = times.to_timestamp() if hasattr(times, "start_time") else times  # pandas' periods
    return np.arange(1, len(rows) + 1) if times is None else times


def _label_rows(label: str, ax: Any) -> None:
    """Name the vertical axis, and shorten any dates, which in full would run together."""
    dates = require("matplotlib.dates", "plot")
    if isinstance(ax.xaxis.get_major_formatter(), dates.AutoDateFormatter):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_ylabel(label)


def _column(rows: PyTree, component: Pick | None) -> np.ndarray:
    leaves = jax.tree.leaves(rows if component is None else jax.vmap(component)(rows))
    if len(leaves) != 1 or leaves[0].size != len(leaves[0]):
        raise ValueError(
            "There is more than one number to draw. Pick one, as in component=lambda x: x[0]."
        )
    return with_nans(np.asarray(leaves[0]).ravel())

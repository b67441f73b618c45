"""Profile likelihoods, and intervals that allow for their Monte Carlo error.

E. L. Ionides, C. Bretó, J. Park, R. A. Smith and A. A. King, Monte Carlo profile confidence
intervals for dynamic systems (2017).
"""

import inspect
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._jax.batching import map_runs
from jaxsamp._jax.random import Key, as_key, split_key
from jaxsamp.core.arrays import as_array, promote
from jaxsamp.core.constraints import FreeSpace, fixed
from jaxsamp.core.status import Result, Status, check, hard_failure, require_one
from jaxsamp.core.struct import static
from jaxsamp.core.trees import PyTree, first_row, is_finite, named_leaves
from jaxsamp.distributions import tree
from jaxsamp.filtering.likelihood import estimate_panel
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.panel import Panel, as_panel
from jaxsamp.filtering.settings import as_filter
from jaxsamp.learn.iterated import iterated_filtering
from jaxsamp.learn.likelihood import maximize_likelihood

_FEWEST_POINTS, _GRID = 5, 501
_FAR_DOWN = 4.0


class Curve(NamedTuple):
    """A smoothed profile."""

    values: np.ndarray
    log_likelihood: np.ndarray
    inflation: float
    """The variance of the maximum's place, with its Monte Carlo error, over that without."""

    def cutoff(self, level: float) -> float:
        """The log-likelihood at the ends of the interval."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, and got {level}.")
        quantile = statistics.NormalDist().inv_cdf((1 + level) / 2)
        return self.log_likelihood.max() - self.inflation * quantile**2 / 2


class Profile(Result):
    """The highest log-likelihood at each value of one parameter. Fields have an axis of values."""

    values: jax.Array
    log_likelihood: jax.Array
    log_likelihood_error: jax.Array
    """The Monte Carlo error of evaluating each, which leaves out that of the fit."""
    params: PyTree
    """Where each was reached."""
    status: jax.Array
    """That of each fit."""
    name: str = static()

    _shown = ("values", "log_likelihood")

    def smoothed(self) -> Curve:
        """A local quadratic smooth of the points that did not fail. It cannot run under `jit`."""
        require_one(self, rank=1)
        kept = np.asarray(hard_failure(self.status) == 0)
        xs, ys = (np.asarray(x, float)[kept] for x in (self.values, self.log_likelihood))
        if len(set(xs)) < _FEWEST_POINTS:
            if len(xs) < len(kept):
                check(self)
            raise ValueError(
                f"Smoothing a profile needs {_FEWEST_POINTS} different values, and this has "
                f"{len(set(xs))}. A dozen or more are better."
            )
        # A fit adds its own scatter to that of the filters that evaluate it.
        return _smooth(xs, ys, 0.2 + 5 * np.median(np.asarray(self.log_likelihood_error)[kept]))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The Monte Carlo adjusted confidence interval (Ionides and others, 2017).

        An end that lies beyond the values tried is infinite.
        """
        curve = self.smoothed()
        xs, heights = curve.values, curve.log_likelihood - curve.cutoff(level)
        low, high = np.flatnonzero(heights >= 0)[[0, -1]]

        def crossing(outside: int, inside: int) -> float:
            return float(np.interp(0, heights[[outside, inside]], xs[[outside, inside]]))

        return (
            crossing(low - 1, low) if low > 0 else -np.inf,
            crossing(high + 1, high) if high < len(xs) - 1 else np.inf,
        )


def profile_likelihood(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    name: str | int,
    values: Any,
    *,
    num_particles: int,
    constraints: PyTree = None,
    inputs: PyTree = None,
    fit: Callable[..., Any] | None = None,
    progress: bool = False,
    **options: Any,
) -> Profile:
    """Hold one parameter at each of some values, and fit the others, all in one batch.

    The result's `interval` allows for Monte Carlo error (Ionides and others, 2017).

    Args:
        params: where every fit starts, such as the `params` of a fit of them all.
        observations: those of one series, or a `Panel`.
        name: that of a scalar parameter, with dots if it is nested, or its place in a tuple.
        values: about a dozen or more, which should reach past both ends of the interval.
        fit: `maximize_likelihood` or `iterated_filtering`. By default the first if the transition
            is continuous and the filter has a gradient, and otherwise the second.
        progress: show a bar.
        **options: for the fit.

    The other arguments are a fit's.
    """
    key, name = as_key(key), str(name)
    params, panel = as_panel(model, params, observations, inputs)
    values = promote(as_array(values, "values"))
    if values.ndim != 1 or not len(values):
        raise ValueError(f"values must be a vector of numbers, and has shape {values.shape}.")
    place, space = _place_of(name, params), FreeSpace(constraints, params)

    def replaced(leaves: list[Any], new: Any) -> PyTree:
        return space.structure.unflatten([*leaves[:place], new, *leaves[place + 1 :]])

    if space.moving == [place]:
        fits = maximize_likelihood, iterated_filtering
        if unknown := set(options).difference(*(inspect.signature(x).parameters for x in fits)):
            raise TypeError(f"The fit has no options {sorted(unknown)}.")
        fit = _evaluate
    elif fit is None:
        fit = _choose_fit(model, space, panel, options)
    options |= {"num_particles": num_particles, "constraints": replaced(space.rules, fixed)}

    def one(key: Key, value: jax.Array) -> tuple[Any, ...]:
        found = fit(key, model, replaced(space.leaves, value), panel, **options)
        is_inside = is_finite(space.rules[place].unconstrain(value))
        status = jnp.where(is_inside, found.status, Status.BAD_START.value)
        height = jnp.where(hard_failure(status) == 0, found.log_likelihood, -jnp.inf)
        return height, found.log_likelihood_error, found.params, status

    keys = split_key(key, len(values))
    heights, errors, ends, statuses = map_runs(one, keys, values, progress=progress)
    return Profile(values, heights, errors, ends, statuses, name)


def _place_of(name: str, params: PyTree) -> int:
    """Which leaf has this name."""
    leaves = dict(named_leaves(params))
    if name not in leaves:
        raise ValueError(f"There is no parameter {name!r}: the parameters are {list(leaves)}.")
    if np.ndim(leaves[name]):
        raise ValueError(
            f"A profile is of one number, and {name} has shape {np.shape(leaves[name])}. Give the "
            "element a name of its own. For one series of a Panel, let an input select it."
        )
    return list(leaves).index(name)


class _Evaluation(NamedTuple):
    params: PyTree
    log_likelihood: jax.Array
    log_likelihood_error: jax.Array
    status: jax.Array


def _evaluate(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    panel: Panel,
    *,
    num_particles: int,
    **options: Any,
) -> _Evaluation:
    """What stands for a fit when nothing is left to fit."""
    chosen = {x: options[x] for x in ("proposal", "resampler", "ess_threshold") if x in options}
    found = estimate_panel(
        key, as_filter(model, num_particles, **chosen).looking_ahead(), params, panel
    )
    return _Evaluation(params, found.value, found.standard_error, found.status)


def _choose_fit(
    model: StateSpaceModel, space: FreeSpace, panel: Panel, options: dict[str, Any]
) -> Callable[..., Any]:
    if options.get("optimizer") is not None:
        return maximize_likelihood
    if options.get("step_size") is not None:
        return iterated_filtering
    key, is_smooth = jax.random.key(0), []

    def value(free: jax.Array) -> jax.Array:
        params = space.constrain(free)
        own, inputs = panel.own(params, 0), first_row(panel.series(0)[1])
        moves = model.transition(own, tree.sample(key, model.initial(own)), inputs)
        is_smooth.append(all(map(tree.is_pathwise, tree.split(moves)[0])))
        return panel.estimate(key, as_filter(model, 2), params)[0]

    try:
        jax.eval_shape(jax.grad(value), space.unconstrain(space.position))
    except ValueError:  # the gradient is refused, and any other mistake is raised again by the fit
        return iterated_filtering
    return maximize_likelihood if all(is_smooth) else iterated_filtering


def _smooth(xs: np.ndarray, ys: np.ndarray, noise: float) -> Curve:
    """Local quadratic regression, on as many neighbours as predict the points left out well.

    Scatter beyond `noise` is the quadratic's failure to fit, and not Monte Carlo error.
    """

    def local(at: np.ndarray, count: Any, trust: np.ndarray) -> tuple[np.ndarray, ...]:
        """A quadratic's terms about each of `at`, their weights, and what solves for it."""
        gaps = xs - at[:, None]
        widths = np.sort(np.abs(np.unique(xs) - at[:, None]))[:, count - 1 : count]
        gaps /= 1.1 * widths
        weights = trust * np.maximum(1 - np.abs(gaps) ** 3, 0) ** 3
        terms, roots = gaps[..., None] ** np.arange(3), np.sqrt(weights)[..., None]
        return terms, weights, np.linalg.pinv(terms * roots) * roots.swapaxes(1, 2)

    def fitted(at: np.ndarray, count: Any, trust: np.ndarray) -> np.ndarray:
        return local(at, count, trust)[2][:, 0] @ ys

    # Far down its sides a profile is steep and noisy, and says little about the interval.
    counts = np.arange(_FEWEST_POINTS - 1, len(set(xs)) + 1)
    trust = 1 / (1 + ((ys.max() - ys) / (_FAR_DOWN + noise)) ** 4)
    inner = trust * (xs > xs.min()) * (xs < xs.max())
    misses = np.array(
        [inner @ (ys - fitted(xs, n, trust * (xs != xs[:, None]))) ** 2 for n in counts]
    )
    count = counts[misses <= 2 * misses.min()].max()
    grid = np.linspace(xs.min(), xs.max(), _GRID)
    heights = fitted(grid, count, trust)

    # The delta method gives the Monte Carlo variance of the top of the quadratic there.
    terms, weights, solver = (x[0] for x in local(grid[[heights.argmax()]], count, trust))
    _, slope, bend = coefficients = solver @ ys
    spare = weights @ np.square(np.eye(len(xs)) - terms @ solver).sum(1)
    variance = min(weights @ np.square(ys - terms @ coefficients) / spare, noise**2)
    is_inside = bend < 0 and abs(slope) < -2 * bend
    shifts = solver[1] - slope / bend * solver[2] if is_inside else solver[1]
    inflation = 1 + variance * (shifts @ shifts) / (2 * abs(bend)) if bend else 1.0
    return Curve(grid, heights, inflation)

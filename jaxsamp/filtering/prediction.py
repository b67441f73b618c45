"""Predicting observations: past the end of a series, and each row from the rows before it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, as_key, derive, fork, normal, uniform
from jaxsamp.core.arrays import as_count, leading_size, promote, require_like
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.status import Status, either, first_failed, first_failure
from jaxsamp.core.struct import static
from jaxsamp.core.trees import (
    PyTree,
    cast_like,
    first_row,
    is_invalid,
    only_where,
    select,
    where_invalid,
)
from jaxsamp.distributions import tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.kalman import Belief
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.monitor import Monitor
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.filtering.run import FilterState, diagnose
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.smc import engine
from jaxsamp.smc.weightless import reweigh
from jaxsamp.weights.bisection import rough_quantiles
from jaxsamp.weights.logspace import (
    failure_of,
    flag_invalid,
    normalize,
    weighted_mean,
    weighted_moments,
)
from jaxsamp.weights.resampling import Resampler, ancestors, resampling_noise
from jaxsamp.weights.sample import WeightedSample

_NO_GRADIENT = (
    "Cannot differentiate a prediction. For the gradient of an expectation, use particle_filter "
    "with `record`, on missing rows if they lie ahead."
)
# A filter and a simulation take the earlier families, so one key may serve them all.
_CHECK_KEYS, _FORECAST_KEYS = 16, 17


class Forecast(SeriesResult):
    """Equally weighted paths into the future. They are NaN from a hard failure on.

    `to_pandas` gives the observations' mean, variance, and 5%, 50% and 95% quantiles.
    """

    states: PyTree
    """With axes (path, row, ...)."""
    observations: PyTree
    """With axes (path, row, ...)."""
    status: jax.Array
    failed_step: jax.Array
    """The row at which a path became invalid, or -1."""

    _shown = ("states", "observations")

    def quantiles(self, probabilities: float | Sequence[float]) -> PyTree:
        """Those of each component of the observations, with axes (row, probability, ...)."""
        found = self._sample().quantile(_as_levels(probabilities))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), found)

    def pooled(self) -> "Forecast":
        """One forecast with all the paths of a batch, such as one over posterior draws."""
        rank, statuses = self.status.ndim, self.status.ravel()
        paths = self.states, self.observations
        paths = jax.tree.map(lambda x: x.reshape(-1, *x.shape[rank + 1 :]), paths)
        steps = self.failed_step.ravel()
        first = jnp.argmin(jnp.where(statuses == 0, jnp.inf, steps))
        return _until_failure(paths, statuses[first], steps[first])

    def _sample(self) -> WeightedSample:
        if self.status.ndim:
            raise ValueError("This is a batch. Join its paths with .pooled(), or pick one run.")
        size = leading_size(self.observations, "observations")
        return WeightedSample._of(_as_numbers(self.observations), jnp.zeros(size))

    def _columns(self) -> dict[str, PyTree]:
        sample, levels = self._sample(), (0.05, 0.5, 0.95)
        moments = {"mean": sample.mean, "variance": sample.variance}
        return moments | _by_level(levels, self.quantiles(levels))


class Predictions(SeriesResult):
    """The distribution of each y_t given y_1..y_{t-1}. It is NaN from a hard failure on."""

    mean: PyTree
    variance: PyTree
    quantiles: PyTree
    """With axes (row, probability, ...)."""
    pit: PyTree
    """The predicted cdf of each component at what was seen, or NaN in a gap. Under the true
    model, one component's values are independent and uniform."""
    status: jax.Array
    """That of the filter, or of the draws from the observation."""
    failed_step: jax.Array
    probabilities: tuple[float, ...] = static()

    _shown = ("mean", "quantiles", "pit")

    def _columns(self) -> dict[str, PyTree]:
        return (
            super()._columns() | _by_level(self.probabilities, self.quantiles) | {"pit": self.pit}
        )


def forecast(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    start: FilterState,
    num_steps: int,
    *,
    num_paths: int = 1000,
    inputs: PyTree = None,
) -> Forecast:
    """Simulate the states and the observations that follow a filter's last row.

    Each path starts from its own draw of the filter's particles, so the paths are a sample of the
    predictive distribution (Kitagawa, 1996), jointly over the rows.

    Args:
        key: a random key. It may be the filter's.
        model: the model. Its observation has to be one that can be drawn from.
        params: any pytree, passed to the model's functions.
        start: a filter's `final`.
        num_steps: how many rows to look ahead.
        num_paths: any positive number.
        inputs: the covariates of the rows ahead, and of those alone.
    """
    key, num_steps = as_key(key), as_count(num_steps, "num_steps")
    params, _, inputs = as_problem(model, params, range(num_steps), inputs)
    if not isinstance(start, FilterState):
        raise TypeError(f"start must be a filter's `final`, not {type(start).__name__}.")
    if np.ndim(start.status):
        raise ValueError("start is a batch. Pass it through map_runs, or pick one run.")
    sizes = {"num_steps": num_steps, "num_paths": as_count(num_paths, "num_paths")}
    return _forecast(key, model, params, start, inputs, **sizes)


def one_step_ahead(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    inputs: PyTree = None,
    probabilities: float | Sequence[float] = (0.05, 0.95),
    proposal: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
) -> Predictions:
    """Predict each row from the rows before it, and say where in that prediction it fell.

    A filter runs over the series, and each particle draws an observation before it sees the row.
    The probability integral transform (PIT; Dawid, 1984) is the row's rank among those draws. Ties
    are broken at random, which keeps it uniform for counts (Brockwell, 2007).

    Args:
        key: a random key.
        model: the model. Its observation has to be one that can be drawn from.
        params: any pytree, passed to the model's functions.
        observations: as for `particle_filter`. A missing row is predicted too.
        num_particles: also the number of draws. A tail of probability q needs 100 / q or so.
        inputs: the covariates.
        probabilities: the levels of the quantiles, as plain numbers inside (0, 1).
        proposal: as for `particle_filter`. It guides the filter, and never the predictions.
        resampler: as for `particle_filter`.
        ess_threshold: as for `particle_filter`.
    """
    key = as_key(key)
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold).in_order()
    levels = _as_levels(probabilities)
    return _one_step_ahead(key, settings, params, observations, inputs, levels=levels)


def _as_levels(probabilities: Any) -> tuple[float, ...]:
    levels = np.atleast_1d(np.asarray(probabilities, float))
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"probabilities must lie inside (0, 1), as in (0.05, 0.95), and got {probabilities!r}."
        )
    return tuple(levels.tolist())


def _by_level(levels: Sequence[float], quantiles: PyTree) -> dict[str, PyTree]:
    return {
        f"{100 * level:g}%": jax.tree.map(lambda x, i=i: x[:, i], quantiles)
        for i, level in enumerate(levels)
    }


def _as_numbers(draws: PyTree) -> PyTree:
    """Floats, with NaN for each invalid count."""
    return jax.tree.map(lambda x, y: jnp.where(where_invalid(x), jnp.nan, y), draws, promote(draws))


def _whole_states(key: Key, particles: PyTree) -> PyTree:
    """A state for each particle, with a fresh draw of any part that is integrated out."""
    if not isinstance(particles, Belief):
        return particles
    return particles.from_noise(normal(key, particles.factor.shape[:2], particles.factor.dtype))


def _observe(key: Key, model: Filtering, states: PyTree, inputs: PyTree) -> PyTree:
    """An observation drawn from each state."""

    def observation(state: PyTree) -> PyTree:
        return model.model.observation(model.params, state, inputs)

    return tree.sample_each(key, observation, states, model.num_particles, lambda x, _, y: y)


def _until_failure(paths: tuple[PyTree, PyTree], status: jax.Array, step: jax.Array) -> Forecast:
    def mask(x: jax.Array) -> jax.Array:
        return only_where(((status == 0) | (jnp.arange(x.shape[1]) < step))[None], x)

    states, observations = jax.tree.map(mask, paths)
    return Forecast(states, observations, status, step)


@compiled
def _forecast(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    start: FilterState,
    inputs: PyTree,
    *,
    num_steps: int,
    num_paths: int,
) -> Forecast:
    plain = Filtering(model, params, None, num_paths)

    def step(states: PyTree, given: tuple[Key, PyTree]) -> tuple[PyTree, PyTree]:
        (move_key, observe_key), row = fork(given[0], 2), Row(None, None, given[1])
        states = plain.propose(move_key, row, states)[0]
        drawn = states, _observe(observe_key, plain, states, row.inputs)
        return states, (drawn, first_failure({Status.INVALID_DRAW: is_invalid(drawn)}))

    def run() -> Forecast:
        keys = derive(key, start.step + jnp.arange(num_steps + 1), _FORECAST_KEYS)
        *choice_keys, state_key = fork(derive(keys[0], 2), 3)
        particles = start.particles.samples if start._kept is None else start._kept
        weights = normalize(start.particles.log_weights)
        chosen = ancestors("multinomial", resampling_noise(*choice_keys), weights, num_paths)
        states = _whole_states(state_key, take(particles, chosen))
        like = plain.specimen(first_row(inputs))
        require_like(first_row(states), like, "A state in start")
        paths, statuses = lax.scan(step, cast_like(states, like), (keys[1:], inputs))[1]
        paths = jax.tree.map(lambda x: x.swapaxes(0, 1), paths)
        return _until_failure(paths, *first_failed(statuses, start.status))

    return without_gradient(run, _NO_GRADIENT)


@dataclasses.dataclass(frozen=True)
class _Predictor(engine.Collector):
    """Counts the rows, and keeps the prediction of each, with its status."""

    key: Key
    model: Filtering
    levels: tuple[float, ...]

    def start(self, cloud: engine.Cloud) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def update(self, count: jax.Array, step: engine.Step) -> tuple[jax.Array, PyTree]:
        row, states = step.row, step.new.particles
        state_key, move_key, observe_key, tie_key = fork(derive(self.key, count, _CHECK_KEYS), 4)
        plain = Filtering(self.model.model, self.model.params, None, self.model.num_particles)
        if isinstance(states, Belief) or not self.model.is_bootstrap:  # they have seen the row
            states = plain.propose(move_key, row, _whole_states(state_key, step.parents))[0]
        draws = _observe(observe_key, plain, states, row.inputs)
        before = step.selection.log_weights
        causes = {Status.INVALID_DRAW: jax.vmap(is_invalid)(draws)}
        weights = normalize(reweigh(before, flag_invalid(jnp.zeros_like(before), causes)))
        levels = jnp.array(self.levels)
        quantiles = jax.tree.map(lambda x: rough_quantiles(weights, x, levels), draws)
        draws = promote(draws)

        def pit(key: Key, x: jax.Array, y: jax.Array) -> jax.Array:
            # The row counts as one more draw, which keeps it off 0 and 1 as a rank would.
            below, tied = weighted_mean(weights, (x < y, x == y))
            own, eps = 1 / weights.ess, jnp.finfo(below.dtype).epsneg
            rank = (below + uniform(key, y.shape, below.dtype) * (tied + own)) / (1 + own)
            return jnp.where(jnp.isnan(y), jnp.nan, jnp.minimum(rank, 1 - eps))

        keys = iter(fork(tie_key, len(jax.tree.leaves(draws))))
        mean, variance = weighted_moments(weights, draws)
        found = {
            "mean": mean,
            "variance": variance,
            "quantiles": quantiles,
            "pit": jax.tree.map(lambda x, y: pit(next(keys), x, y), draws, row.observation),
        }
        return count + 1, (found, weights.status)


@compiled
def _one_step_ahead(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    *,
    levels: tuple[float, ...],
) -> Predictions:
    def predict() -> Predictions:
        model, rows = settings.at(params), prepare(observations, inputs)
        length = leading_size(observations, "observations")
        cloud, noise = model.launch(key, rows)
        collectors = {"monitor": Monitor(model), "ahead": _Predictor(key, model, levels)}
        run = engine.run(model, settings.resampling, cloud, rows, noise, collectors)
        found, statuses = run.rows["ahead"]
        status, step = first_failed(
            either(failure_of(run.log_gains), statuses), cloud.weights.status
        )
        usable = (status == 0) | (jnp.arange(length) < step)
        status, step = select(status == 0, diagnose(model, rows, run, usable), (status, step))
        found = only_where(usable, found)
        return Predictions(**found, status=status, failed_step=step, probabilities=levels)

    return without_gradient(predict, _NO_GRADIENT)

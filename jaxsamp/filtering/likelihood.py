"""The likelihood of a state-space model, by the best filter that the model allows."""

import jax
import jax.numpy as jnp

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.random import Key, as_key
from jaxsamp.core.status import Result, first_failed, hard_failure
from jaxsamp.core.trees import PyTree, first_row
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.panel import Panel, as_panel
from jaxsamp.filtering.run import run_filter
from jaxsamp.filtering.settings import Filter, as_filter


class LogLikelihood(Result):
    """An estimate of the log-likelihood."""

    value: jax.Array
    """Its exponential is unbiased for the likelihood. -inf after a hard failure."""
    standard_error: jax.Array
    """Its Monte Carlo standard error, from this run alone: inf if that is too large to tell."""
    status: jax.Array
    failed_step: jax.Array
    """The row at which the run failed or lost track, or -1."""
    failed_series: jax.Array
    """Which series of a `Panel` that row is in, or -1."""

    _shown = ("value", "standard_error")

    def _detail(self, run: tuple[int, ...]) -> str:
        series = self.failed_series[run]
        return super()._detail(run) + (f" of series {series}" if series >= 0 else "")


def log_likelihood(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    inputs: PyTree = None,
) -> LogLikelihood:
    """Estimate the log-likelihood. `jax.grad` of its `value` is a consistent estimate of the score.

    It is a Kalman filter for a linear-Gaussian model. Where the transition has a normal part, it is
    a twisted filter (Guarniero, Johansen and Lee, 2017) whose twist is fitted inside the call,
    unless that would do harm. Otherwise it is the bootstrap filter.

    The arguments are `particle_filter`'s, and `observations` may be a `Panel`.
    """
    key = as_key(key)
    params, panel = as_panel(model, params, observations, inputs)
    return estimate_panel(key, as_filter(model, num_particles).looking_ahead(), params, panel)


@compiled
def estimate_panel(key: Key, settings: Filter, params: PyTree, panel: Panel) -> LogLikelihood:
    """`log_likelihood`, for arguments that have been checked."""

    def one(key: Key, _: jax.Array, index: jax.Array) -> PyTree:
        observations, inputs, num_rows = panel.series(index)
        own = panel.own(params, index)
        run = run_filter(key, settings, own, observations, inputs, None, None, num_rows, None)[0]
        return run.log_likelihood, run.log_likelihood_error, run.status, run.failed_step

    values, errors, statuses, rows = first_row(panel.each(one, key[None], settings.num_particles))
    hard = hard_failure(statuses)
    status, series = first_failed(jnp.where(hard.any(), hard, statuses))
    error = jnp.sqrt(jnp.square(errors).sum())
    named = series if len(values) > 1 else jnp.full_like(series, -1)
    return LogLikelihood(values.sum(), error, status, rows[series], named)

"""The likelihood of a state-space model, by the best filter that the model allows."""

import jax

from jaxsamp._jax.random import Key, as_key
from jaxsamp.core.status import Result
from jaxsamp.core.trees import PyTree
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.run import estimate_with_error
from jaxsamp.filtering.settings import as_filter


class LogLikelihood(Result):
    """An estimate of the log-likelihood."""

    value: jax.Array
    """Its exponential is unbiased for the likelihood. -inf after a hard failure."""
    standard_error: jax.Array
    """Its Monte Carlo standard error, from this run alone: inf if that is too large to tell."""
    status: jax.Array
    failed_step: jax.Array
    """The row at which the run failed or lost track, or -1."""

    _shown = ("value", "standard_error")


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

    The arguments are `particle_filter`'s.
    """
    key = as_key(key)
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles).looking_ahead()
    return LogLikelihood(*estimate_with_error(key, settings, params, observations, inputs))

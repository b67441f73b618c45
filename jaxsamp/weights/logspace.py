"""Normalising weights that are held as logarithms."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.core.arrays import as_floats
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, select


class Weights(NamedTuple):
    """Normalised weights. After a failure, all of them are zero."""

    relative: jax.Array
    """The weights over the largest of them."""
    total: jax.Array
    """The sum of `relative`."""
    log_total: jax.Array
    """The log of the sum of the weights as they were given."""
    ess: jax.Array
    status: jax.Array

    @property
    def normalized(self) -> jax.Array:
        return self.relative / self.total

    @property
    def log_mean(self) -> jax.Array:
        return self.log_total - math.log(self.relative.shape[0])


def flag_invalid(log_weights: jax.Array, invalid: dict[Status, jax.Array]) -> jax.Array:
    """Mark where each cause of failure holds, for `normalize` to find. The first cause prevails."""
    for cause, holds in reversed(invalid.items()):
        log_weights = jnp.where(holds, _marks(log_weights)[cause], log_weights)
    return log_weights


def failure_mark(status: jax.Array) -> jax.Array:
    """The log weight that makes a sample fail, with this `status` if weights can have it."""
    marks = {Status.INVALID_DRAW: status == Status.INVALID_DRAW.value}
    return flag_invalid(jnp.where(status == Status.ZERO_WEIGHTS.value, -jnp.inf, jnp.nan), marks)


def _marks(like: jax.Array) -> dict[Status, float]:
    # Failures rank above every real log weight, so the maximum reports them with no further pass.
    top = float(jnp.finfo(like.dtype).max)
    return {Status.INVALID_DRAW: top / 2, Status.INVALID_DENSITY: top / 4}


def _mark_density(log_weights: jax.Array) -> jax.Array:
    return flag_invalid(log_weights, {Status.INVALID_DENSITY: ~(log_weights < jnp.inf)})


def peak_of(log_weights: jax.Array) -> jax.Array:
    """The largest log weight, or the mark of a failure."""
    return _mark_density(lax.stop_gradient(log_weights)).max()


def failure_of(peak: jax.Array) -> jax.Array:
    """The status of log weights with this peak."""
    causes = {cause: peak >= mark for cause, mark in _marks(peak).items()}
    return first_failure(causes | {Status.ZERO_WEIGHTS: peak == -jnp.inf})


def normalize(log_weights: jax.Array) -> Weights:
    """Normalise a vector of log weights, of which any but not all may be -inf."""
    log_weights = _mark_density(log_weights)
    peak = lax.stop_gradient(log_weights).max()
    status = failure_of(peak)
    ok = status == 0
    relative = jnp.exp(jnp.where(ok, log_weights - peak, -jnp.inf))
    total = jnp.where(ok, relative.sum(), 1)
    ess = total**2 / jnp.where(ok, jnp.square(relative).sum(), 1)
    return Weights(relative, total, jnp.where(ok, peak + jnp.log(total), -jnp.inf), ess, status)


def weighted_mean(weights: Weights, samples: PyTree) -> PyTree:
    """The mean of each leaf. Whatever a sample of zero weight holds is ignored."""

    def mean(leaf: jax.Array) -> jax.Array:
        live = select(weights.relative > 0, as_floats(leaf)[0], 0)
        return (jnp.moveaxis(live, 0, -1) * weights.relative).sum(-1) / weights.total

    return jax.tree.map(mean, samples)


def weighted_moments(weights: Weights, samples: PyTree) -> tuple[PyTree, PyTree]:
    """The mean and the variance of each leaf."""
    mean = weighted_mean(weights, samples)
    squares = jax.tree.map(
        lambda leaf, centre: select(weights.relative > 0, leaf - centre, 0) ** 2, samples, mean
    )
    return mean, weighted_mean(weights, squares)

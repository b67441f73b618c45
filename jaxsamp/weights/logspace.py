"""Normalising weights that are held as logarithms."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.logsumexp import peak_and_sums
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, select

_MARKED = Status.PARTLY_MISSING, Status.INVALID_DRAW, Status.INVALID_DENSITY


class Weights(NamedTuple):
    """Log weights and what normalises them. After a failure, all the weights are zero."""

    log_weights: jax.Array
    """As they were given, but for the marks of failure."""
    peak: jax.Array
    """The largest of them."""
    sum: jax.Array
    """The sum of the weights over the largest."""
    sum_of_squares: jax.Array

    @property
    def status(self) -> jax.Array:
        return failure_of(self.peak)

    @property
    def is_invalid(self) -> jax.Array:
        """Whether they failed for another reason than that all are zero."""
        return is_mark(self.peak)

    @property
    def _is_sound(self) -> jax.Array:
        return (self.peak > -jnp.inf) & ~self.is_invalid

    @property
    def relative(self) -> jax.Array:
        """The weights over the largest of them."""
        return jnp.exp(jnp.where(self._is_sound, self.log_weights - self.peak, -jnp.inf))

    @property
    def total(self) -> jax.Array:
        """The sum of `relative`, or 1 after a failure."""
        return jnp.where(self._is_sound, self.sum, 1)

    @property
    def normalized(self) -> jax.Array:
        return self.relative / self.total

    @property
    def log_normalized(self) -> jax.Array:
        shifted = self.log_weights - self.peak - jnp.log(self.total)
        return jnp.where(self._is_sound, shifted, -jnp.inf)

    @property
    def log_total_or_mark(self) -> jax.Array:
        """`log_total`, from which `failure_of` can tell the status."""
        return self.peak + jnp.log(self.total)

    @property
    def log_total(self) -> jax.Array:
        """The log of the sum of the weights as they were given."""
        return jnp.where(self._is_sound, self.log_total_or_mark, -jnp.inf)

    @property
    def log_mean(self) -> jax.Array:
        return self.log_total - math.log(self.log_weights.shape[0])

    @property
    def ess(self) -> jax.Array:
        return self.total**2 / jnp.where(self._is_sound, self.sum_of_squares, 1)


def equal_weights(scores: jax.Array, is_invalid: jax.Array) -> Weights:
    """The weights of a first draw. `scores` are zeros, whose derivatives are left unnormalised."""
    size = jnp.asarray(len(scores), scores.dtype)
    peak = flag_invalid(jnp.zeros_like(size), {Status.INVALID_DRAW: is_invalid})
    return Weights(scores, peak, size, size)


def flag_invalid(log_weights: jax.Array, invalid: dict[Status, jax.Array]) -> jax.Array:
    """Mark where each cause of failure holds, for `normalize` to find. The first cause prevails."""
    for cause, holds in reversed(invalid.items()):
        log_weights = jnp.where(holds, _marks(log_weights)[cause], log_weights)
    return log_weights


def failure_mark(status: jax.Array) -> jax.Array:
    """The log weight that makes a sample fail, with this `status` if weights can have it."""
    marks = {cause: status == cause.value for cause in _MARKED[:-1]}
    return flag_invalid(jnp.where(status == Status.ZERO_WEIGHTS.value, -jnp.inf, jnp.nan), marks)


def _marks(like: jax.Array) -> dict[Status, float]:
    # Failures rank above every real log weight, so the maximum reports them with no further pass.
    top = float(jnp.finfo(like.dtype).max)
    return {cause: top / 2**rank for rank, cause in enumerate(_MARKED, 1)}


def is_mark(log_weights: jax.Array) -> jax.Array:
    """Where a log weight is NaN, +inf, or marked with a failure."""
    return ~(log_weights < min(_marks(log_weights).values()))


def mark_density(log_weights: jax.Array) -> jax.Array:
    """The log weights, with the mark of `INVALID_DENSITY` for each NaN or +inf."""
    return flag_invalid(log_weights, {Status.INVALID_DENSITY: ~(log_weights < jnp.inf)})


def peak_of(log_weights: jax.Array) -> jax.Array:
    """The largest log weight, or the mark of a failure."""
    return mark_density(lax.stop_gradient(log_weights)).max()


def failure_of(peak: jax.Array) -> jax.Array:
    """The status of log weights with this peak."""
    causes = {cause: peak >= mark for cause, mark in _marks(peak).items()}
    return first_failure(causes | {Status.ZERO_WEIGHTS: peak == -jnp.inf})


def normalize(log_weights: jax.Array) -> Weights:
    """Normalise a vector of log weights, of which any but not all may be -inf."""
    log_weights = mark_density(log_weights)
    return Weights(log_weights, *peak_and_sums(log_weights))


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

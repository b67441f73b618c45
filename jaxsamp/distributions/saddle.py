"""Log masses in Loader's saddle-point form, which has no large terms that cancel.

C. Loader, Fast and accurate computation of binomial probabilities (2000).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, shrinking

Pair = tuple[jax.Array, jax.Array]
Remainder = Callable[[jax.Array], jax.Array]


def stirling_remainder(x: jax.Array) -> jax.Array:
    """log Γ(x + 1) less Stirling's formula, for x > 0."""
    start, series = _stirling_series(x)
    small = jnp.minimum(x, start)
    direct = jax.lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_ROOT_TWO_PI
    return jnp.where(x < start, direct, series)


def _count_remainder(k: jax.Array) -> jax.Array:
    """`stirling_remainder` of a whole number, with no log gamma to evaluate."""
    start, value = _stirling_series(k)
    for n in range(1, start):
        exact = math.lgamma(n + 1) - (n + 0.5) * math.log(n) + n - LOG_ROOT_TWO_PI
        value = jnp.where(k == n, exact, value)
    return value


def _stirling_series(x: jax.Array) -> tuple[int, jax.Array]:
    """From where the series is exact to rounding, and its value."""
    start, terms = (16, 5) if x.dtype == jnp.float64 else (4, 3)
    inverse = 1 / jnp.maximum(x, start)
    total = jnp.zeros_like(x)
    for coefficient in reversed((1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)[:terms]):
        total = coefficient + total * inverse**2
    return start, total * inverse


def deviance(x: jax.Array, mean: jax.Array, log_mean: jax.Array, gap: jax.Array) -> jax.Array:
    """x log(x / mean) - gap, where gap is x - mean and is known more exactly than that.

    The mean may have underflowed or overflowed, and so its log is given too.
    """
    unit = shrinking(x)
    is_near = (gap < x / 3) & (gap > -x / 2)
    small = jnp.where(is_near, gap, 0)
    ratio = small * unit / (2 * (x * unit) - small * unit)
    series = jnp.zeros_like(ratio)
    for odd in range(23 if ratio.dtype == jnp.float64 else 11, 1, -2):
        series = (2 / odd + series) * ratio**2
    # The log of a quotient has more digits than a difference of logs, but less range.
    is_usual = (mean > 1e-15) & (mean < 1e15) & (x > 1e-15) & (x < 1e15)
    log_ratio = jnp.log(x / jnp.where(is_usual, mean, 1)) - jnp.where(is_usual, 0, log_mean)
    far = jnp.where(gap == -jnp.inf, jnp.inf, x * log_ratio - gap)
    return jnp.where(is_near, ratio * (small + x * series), far)


def log_poisson(k: jax.Array, rate: jax.Array, gap: jax.Array) -> jax.Array:
    """The Poisson log mass, for k > 0 and rate > 0."""
    exponent = _count_remainder(k) + deviance(k, rate, jnp.log(rate), gap)
    return -exponent - 0.5 * jnp.log(k) - LOG_ROOT_TWO_PI


def log_binomial(counts: Pair, means: Pair, gap: jax.Array) -> jax.Array:
    """The binomial log mass of successes and failures, where these and their means are positive."""
    log_means = jnp.log(means[0]), jnp.log(means[1])
    value = binomial_exponent(counts, means, log_means, gap, _count_remainder)
    return value + 0.5 * jnp.log(1 / counts[0] + 1 / counts[1])


def binomial_exponent(
    counts: Pair, means: Pair, log_means: Pair, gap: jax.Array, remainder: Remainder
) -> jax.Array:
    """The binomial log mass of k successes and j failures, less log(1 / k + 1 / j) / 2."""
    k, j = counts
    corrections = remainder(k + j) - remainder(k) - remainder(j)
    deviances = deviance(k, means[0], log_means[0], gap) + deviance(j, means[1], log_means[1], -gap)
    return corrections - deviances - LOG_ROOT_TWO_PI

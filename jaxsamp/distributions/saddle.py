"""Log masses in Loader's saddle-point form, which has no large terms that cancel.

C. Loader, Fast and accurate computation of binomial probabilities (2000).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsamp.distributions.base import LOG_ROOT_TWO_PI

Remainder = Callable[[jax.Array], jax.Array]


def stirling_remainder(x: jax.Array) -> jax.Array:
    """log Γ(x + 1) less Stirling's formula, for x > 0."""
    start, series = _stirling_series(x)
    small = jnp.minimum(x, start)
    direct = jax.lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_ROOT_TWO_PI
    return jnp.where(x < start, direct, series)


def count_remainder(k: jax.Array) -> jax.Array:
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


def _deviance(x: jax.Array, mean: jax.Array, gap: jax.Array) -> jax.Array:
    """x log(x / mean) - gap, where gap is x - mean and is known more exactly than that."""
    ratio = gap / (x + mean)
    series = jnp.zeros_like(ratio)
    for odd in range(23 if ratio.dtype == jnp.float64 else 11, 1, -2):
        series = (1 / odd + series) * ratio**2
    # The ratio is capped where it would overflow; what the cap leaves out is added in logs.
    floor = x * 1e-30
    far = x * jnp.log(x / jnp.maximum(mean, floor)) - gap
    far = jnp.where(mean < floor, x * (jnp.log(x) - jnp.log(mean)) - gap, far)
    return jnp.where(jnp.abs(ratio) < 0.2, ratio * (gap + 2 * x * series), far)


def log_poisson(k: jax.Array, rate: jax.Array, gap: jax.Array, remainder: Remainder) -> jax.Array:
    """The Poisson log mass, for k > 0 and rate > 0."""
    return -remainder(k) - _deviance(k, rate, gap) - 0.5 * jnp.log(k) - LOG_ROOT_TWO_PI


def log_binomial(
    counts: tuple[jax.Array, jax.Array],
    means: tuple[jax.Array, jax.Array],
    gap: jax.Array,
    remainder: Remainder,
) -> jax.Array:
    """The binomial log mass of successes and failures, where these and their means are positive."""
    k, j = counts
    corrections = remainder(k + j) - remainder(k) - remainder(j)
    deviances = _deviance(k, means[0], gap) + _deviance(j, means[1], -gap)
    return corrections - deviances + 0.5 * jnp.log(1 / k + 1 / j) - LOG_ROOT_TWO_PI

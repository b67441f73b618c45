"""Exact Poisson and binomial draws: inversion for a small mean, transformed rejection otherwise.

W. Hörmann, The transformed rejection method for generating Poisson random variables (1993), and
The generation of binomial random variates (1993).
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.fusion import materialize
from jaxsamp.distributions.retry import Stream, elementwise, uniforms, until_accepted
from jaxsamp.distributions.saddle import log_binomial, log_poisson

_SMALL_MEAN = 10
_UNROLL = 8


@elementwise
def poisson(stream: Stream, rate: jax.Array) -> jax.Array:
    """Poisson draws, for a rate that is not negative."""
    small = rate < _SMALL_MEAN
    mean = jnp.where(small, rate, 0)
    counts = _invert(stream, -mean, lambda k: mean * (1 / k))
    return until_accepted(_poisson_attempt, stream, ~small, counts, rate)


@elementwise
def binomial(stream: Stream, total: jax.Array, p: jax.Array) -> jax.Array:
    """Binomial draws, for a probability of at most one half."""
    n = total.astype(p.dtype)
    small = n * p < _SMALL_MEAN
    few, odds = jnp.where(small, n, 0), p / (1 - p)
    counts = _invert(stream, few * jnp.log1p(-p), lambda k: odds * (few - (k - 1)) * (1 / k))
    return until_accepted(_binomial_attempt, stream, ~small, counts, p, total)


def _invert(stream: Stream, log_zero: jax.Array, ratio: Callable[[Any], jax.Array]) -> jax.Array:
    """Walk up from zero, given its log mass and the ratio of each mass to the one before."""
    # Working from the upper tail keeps a tiny chance of a nonzero count accurate.
    above = -jnp.expm1(log_zero)
    share = float(jnp.finfo(above.dtype).eps) / 16
    negligible, longest = above * share, _longest_walk(share)

    def going(mass: jax.Array, excess: jax.Array) -> jax.Array:
        return (excess > 0) & (mass > negligible)

    def walk(state: Any, steps: int = _UNROLL) -> Any:
        k, mass, excess, counts = state
        for _ in range(steps):
            k += 1
            mass *= ratio(k)
            counts += going(mass, excess)
            excess -= mass
        return k, *materialize(mass, excess, counts)

    excess = above - uniforms(stream, 0, above.dtype)[0]
    start = (jnp.zeros((), above.dtype), jnp.exp(log_zero), excess, jnp.zeros(above.shape, int))
    if tricks.uses("masked_turns"):
        return walk(start, longest)[3]
    return lax.while_loop(lambda s: going(*s[1:3]).any() & (s[0] < longest), walk, start)[3]


def _longest_walk(mass: float) -> int:
    """The count from which no small mean gives this much mass. The Poisson has the longest tail."""
    return next(
        k
        for k in itertools.count(_SMALL_MEAN)
        if _SMALL_MEAN**k / math.factorial(k) < mass * math.expm1(_SMALL_MEAN)
    )


def _candidate(u: jax.Array, a: jax.Array, b: jax.Array, mean: jax.Array, shift: float) -> Any:
    """A count under the hat, its gap from the mean, and the hat's slope.

    The count is an integer offset from the mean's floor, so that it is exact past 2**24.
    """
    edge, floor = jnp.minimum(u, 1 - u), jnp.floor(mean)
    offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + (mean - floor + shift))
    offset = jnp.clip(offset, -30 * b, 30 * b)
    steps = offset.astype(int)
    return floor.astype(int) + steps, offset - (mean - floor), a / edge**2 + b


def _poisson_attempt(u: jax.Array, v: jax.Array, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    count, gap, slope = _candidate(u, -0.059 + 0.02483 * b, b, rate, 0.43)
    k = count.astype(rate.dtype)
    log_mass = jnp.where(count == 0, -rate, log_poisson(k, rate, gap))
    return count, (count >= 0) & (jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / slope) <= log_mass)


def _binomial_attempt(
    u: jax.Array, v: jax.Array, p: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
    n = total.astype(p.dtype)
    mean, spread = n * p, jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    count, gap, slope = _candidate(u, -0.0873 + 0.0248 * b + 0.01 * p, b, mean, 0.5)

    def log_mass(k: jax.Array, j: jax.Array, gap: jax.Array) -> jax.Array:
        return log_binomial((k, j), (mean, n - mean), gap)

    mode = jnp.floor(mean + p)
    inner = log_mass(count.astype(p.dtype), (total - count).astype(p.dtype), gap)
    at_ends = n * jnp.where(count == 0, jnp.log1p(-p), jnp.log(p))
    ratio = jnp.where((count == 0) | (count == total), at_ends, inner)
    ratio -= log_mass(mode, n - mode, mode - mean)
    under = jnp.log(v * (2.83 + 5.1 / b) * spread / slope) <= ratio
    return count, (count >= 0) & (count <= total) & under

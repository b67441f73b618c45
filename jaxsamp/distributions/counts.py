"""Distributions of counts, accurate in float32 at counts in the millions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, Shape, fork
from jaxsamp._jax.taint import marked
from jaxsamp.core.arrays import as_array, as_floats
from jaxsamp.core.trees import is_float
from jaxsamp.distributions import count_draws
from jaxsamp.distributions.base import Builtin, guard, is_positive, shrinking
from jaxsamp.distributions.gamma import Gamma
from jaxsamp.distributions.saddle import (
    binomial_exponent,
    log_binomial,
    log_poisson,
    stirling_remainder,
)


class Poisson(Builtin):
    """The Poisson distribution. Draws need a rate under 2e9, unless `jax_enable_x64` is on."""

    rate: Any

    has_rsample = False

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        valid = (self.rate >= 0) & (self.rate < 0.99 * jnp.iinfo(jnp.result_type(int)).max)
        counts = count_draws.poisson(key, shape, jnp.where(valid, self.rate, 0))
        return marked(valid, counts)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        k, is_count = _as_count(x, self.dtype)
        inner = is_count & (k > 0) & is_positive(self.rate)
        k_inner, rate = jnp.where(k > 0, k, 1), jnp.where(inner, self.rate, 1)
        gap = k_inner - rate + _rounding(x, k)
        value = jnp.where(inner, log_poisson(k_inner, rate, gap), -self.rate)
        return guard(value, x, inner | (x == 0), _is_mean(self.rate))


class Binomial(Builtin):
    """The number of successes in `total_count` trials, which has to be a whole number."""

    total_count: Any
    probs: Any

    has_rsample = False

    def __post_init__(self) -> None:
        self._set(total_count=as_total(self.total_count), probs=as_floats(self.probs)[0])
        self._require_broadcast()

    def _valid(self) -> jax.Array:
        return (self.total_count >= 0) & (self.probs >= 0) & (self.probs <= 1)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        valid, rarer = self._valid(), jnp.minimum(self.probs, 1 - self.probs)
        counts = count_draws.binomial(key, shape, self.total_count, jnp.where(valid, rarer, 0))
        counts = jnp.where(self.probs > 0.5, self.total_count - counts, counts)
        return marked(valid, counts)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        # Counting the rarer outcome keeps its mean, and the gap from it, accurate.
        flip, successes = self.probs > 0.5, x.astype(int)
        p = jnp.where(flip, 1 - self.probs, self.probs)
        rare = jnp.where(flip, self.total_count - successes, successes)
        possible = (successes == x) & (rare >= 0) & (rare <= self.total_count)
        possible &= (rare == 0) | (p > 0)
        inner = possible & (rare > 0) & (rare < self.total_count)
        k, j = (jnp.where(inner, c, 1).astype(p.dtype) for c in (rare, self.total_count - rare))
        mean = (k + j) * jnp.where(inner, p, 0.5)
        gap = k - mean + _rounding(jnp.where(inner, rare, 1), k)
        middle = log_binomial((k, j), (mean, k + j - mean), gap)
        ends = jnp.where(rare == 0, jnp.log1p(-p), jnp.log(jnp.where(p > 0, p, 1)))
        return guard(jnp.where(inner, middle, self.total_count * ends), x, possible, self._valid())


class NegativeBinomial(Builtin):
    """Counts whose variance is `mean + mean**2 / concentration`. A mean of zero gives zero."""

    mean: Any
    concentration: Any

    has_rsample = False

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        mixing_key, key = fork(key, 2)
        mixing = Gamma(self.concentration, self.concentration)._sample(mixing_key, shape)
        return Poisson(jnp.where(self.mean >= 0, self.mean * mixing, jnp.nan))._sample(key, shape)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        k, is_count = _as_count(x, self.dtype)
        r = self.concentration
        inner = is_count & (k > 0) & is_positive(self.mean)
        k, mean = jnp.where(k > 0, k, 1), jnp.where(is_positive(self.mean), self.mean, 1)
        log_k, log_mean, log_r = jnp.log(k), jnp.log(mean), jnp.log(r)
        log_trials, log_sum = jnp.logaddexp(log_k, log_r), jnp.logaddexp(log_mean, log_r)
        unit = shrinking(jnp.maximum(mean, r))
        total = mean * unit + r * unit
        p, q = mean * unit / total, r * unit / total
        gap = jnp.where(q > 1e-30, q * (k - mean), r * ((k - mean) * unit / jnp.maximum(total, 1)))
        means = k * p + r * p, k * q + r * q
        log_means = log_trials - log_sum + log_mean, log_trials - log_sum + log_r
        value = binomial_exponent((k, r), means, log_means, gap, stirling_remainder)
        value += 0.5 * (log_r - log_k - log_trials)
        # The mass at zero is q ** r, whose log is found from whichever of p and q has the digits.
        log_q = jnp.where(p < 0.5, jnp.log1p(-jnp.where(p < 0.5, p, 0)), log_r - log_sum)
        at_zero = jnp.where(is_positive(self.mean) & (p > 1e-30), r * log_q, -self.mean)
        value = jnp.where(inner, value, at_zero)
        return guard(value, x, inner | (x == 0), _is_mean(self.mean) & is_positive(r))


def as_total(total_count: Any) -> jax.Array:
    """A number of trials as integers, which are negative where it is not whole."""
    total = jnp.asarray(as_array(total_count, "total_count"))
    if is_float(total):
        total = jnp.where(total.astype(int) == total, total, -1)
    return total.astype(int)


def _is_mean(value: jax.Array) -> jax.Array:
    # XLA takes `exp(x) >= 0` for true, even where x is NaN.
    return (value >= 0) & ~jnp.isnan(value)


def _as_count(x: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """`x` as floats, with 0 where it is no count, and where it is one."""
    k = x.astype(dtype)
    is_count = (k >= 0) & (k < jnp.inf) & (k == jnp.floor(k))
    return jnp.where(is_count, k, 0), is_count


def _rounding(x: jax.Array, k: jax.Array) -> Any:
    """What the float `k` lost of the integer `x`."""
    return 0 if is_float(x) else jnp.where(k > 2**24, x.astype(int) - k.astype(int), 0)

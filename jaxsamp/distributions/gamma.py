"""The gamma and beta distributions.

G. Marsaglia and W. W. Tsang, A simple method for generating gamma variables (2000).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, Shape, fork, uniform
from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, Builtin, guard, is_positive
from jaxsamp.distributions.retry import Stream, elementwise, until_accepted
from jaxsamp.distributions.saddle import binomial_exponent, deviance, stirling_remainder


class Gamma(Builtin):
    """The gamma distribution, with mean `concentration / rate`."""

    concentration: Any
    rate: Any = 1.0

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        draws, log_factor = standard_gamma(key, shape, self.concentration)
        draws = jnp.maximum(draws * jnp.exp(log_factor) / self.rate, jnp.finfo(self.dtype).tiny)
        return jnp.where(is_positive(self.concentration, self.rate), draws, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        a, inner = self.concentration, is_positive(x)
        safe = jnp.where(inner, x, 1).astype(jnp.result_type(x, a))
        mean, log_x = self.rate * safe, jnp.log(safe)
        exponent = stirling_remainder(a) + deviance(a, mean, jnp.log(self.rate) + log_x, a - mean)
        value = 0.5 * jnp.log(a) - exponent - log_x - LOG_ROOT_TWO_PI
        value = jnp.where(inner, value, _at_edge(a, self.rate))
        return guard(value, x, inner | (x == 0), is_positive(a, self.rate))


class Beta(Builtin):
    """The beta distribution, with mean `concentration1 / (concentration1 + concentration0)`."""

    concentration1: Any
    concentration0: Any

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        first_key, second_key = fork(key, 2)
        first, first_factor = standard_gamma(first_key, shape, self.concentration1)
        second, second_factor = standard_gamma(second_key, shape, self.concentration0)
        draws = jax.nn.sigmoid(jnp.log(first / second) + first_factor - second_factor)
        limits = jnp.finfo(self.dtype)
        draws = jnp.clip(draws, limits.tiny, 1 - limits.epsneg)
        return jnp.where(is_positive(self.concentration1, self.concentration0), draws, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        a, b = self.concentration1, self.concentration0
        inner = (x > 0) & (x < 1)
        p = jnp.where(inner, x, 0.5)
        log_p, log_q, log_sum = jnp.log(p), jnp.log1p(-p), jnp.logaddexp(jnp.log(a), jnp.log(b))
        means = a * p + b * p, a * (1 - p) + b * (1 - p)
        log_means, gap = (log_sum + log_p, log_sum + log_q), a * (1 - p) - b * p
        value = binomial_exponent((a, b), means, log_means, gap, stirling_remainder)
        value += 0.5 * (jnp.log(a) + jnp.log(b) - log_sum) - log_p - log_q
        value = jnp.where(inner, value, jnp.where(x == 0, _at_edge(a, b), _at_edge(b, a)))
        return guard(value, x, (x >= 0) & (x <= 1), is_positive(a, b))


def _at_edge(power: jax.Array, height: jax.Array) -> jax.Array:
    """The log at 0 of a density that goes as x ** (power - 1), and is `height` if flat."""
    return jnp.where(power == 1, jnp.log(height), jnp.where(power < 1, jnp.inf, -jnp.inf))


def standard_gamma(key: Key, shape: Shape, a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gamma draws as a value and the log of a factor, which may be too small to hold."""
    key, factor_key = fork(key, 2)
    a = jnp.where(is_positive(a), a, 1)
    raised = jnp.broadcast_to(jnp.where(a < 1, a + 1, a), shape)
    log_factor = jnp.where(a < 1, jnp.log(uniform(factor_key, shape, a.dtype)) / a, 0)
    return _pathwise(raised, _draw(key, shape, raised)), log_factor


@jax.custom_jvp
def _pathwise(a: jax.Array, draws: jax.Array) -> jax.Array:
    return draws


@_pathwise.defjvp
def _pathwise_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The implicit derivative is a series that slows and loses digits as `a` grows. By then the
    # Wilson-Hilferty transform of a normal has the same derivative, to about one part in a ** 1.5.
    a, draws = primals
    large = a > (1e5 if a.dtype == jnp.float64 else 1e3)
    implicit = lax.random_gamma_grad(jnp.where(large, 1, a), jnp.where(large, 1, draws))
    root = jnp.cbrt(draws / a)
    return draws, tangents[0] * jnp.where(large, root**2 * (1.5 + 1 / (6 * a) - root / 2), implicit)


@elementwise
def _draw(stream: Stream, a: jax.Array) -> jax.Array:
    return until_accepted(_attempt, stream, jnp.ones(a.shape, bool), jnp.zeros_like(a), a - 1 / 3)


def _attempt(u: jax.Array, v: jax.Array, d: jax.Array) -> tuple[jax.Array, jax.Array]:
    edge = jnp.maximum(2 * u - 1, jnp.finfo(u.dtype).epsneg - 1)
    t = math.sqrt(2) * lax.erf_inv(edge) * lax.rsqrt(9 * d)
    log_ratio = 3 * d * (jnp.log1p(t) - t + t**2 / 2 - t**3 / 3)
    draws = jnp.where(t > -0.1, d + d * t * (3 + t * (3 + t)), d * (1 + t) ** 3)
    return draws, jnp.log(v) < log_ratio

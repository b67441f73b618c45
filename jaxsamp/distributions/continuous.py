"""Continuous distributions that are a closed form of their noise."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax import random
from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, FromNoise, guard, is_positive, shrinking


class Normal(FromNoise):
    """The normal distribution. A scale of zero is a point mass."""

    loc: Any = 0.0
    scale: Any = 1.0

    noise = staticmethod(random.normal)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return self.loc + jnp.where(self.scale >= 0, self.scale, jnp.nan) * noise

    def _log_prob(self, x: jax.Array) -> jax.Array:
        return _normal_log_prob(x - self.loc, self.scale)


@jax.custom_jvp
def _normal_log_prob(gap: jax.Array, scale: jax.Array) -> jax.Array:
    z = jnp.where(jnp.isinf(gap), gap, gap / scale)
    smooth = -0.5 * jnp.square(z) - jnp.log(scale) - LOG_ROOT_TWO_PI
    return jnp.where(scale == 0, jnp.where(gap == 0, jnp.inf, -jnp.inf * jnp.abs(gap)), smooth)


@_normal_log_prob.defjvp
def _normal_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    gap, scale = primals
    value = _normal_log_prob(gap, scale)
    # Where the density has underflowed the slope may overflow, and 0 * inf would spread a NaN.
    precision = jnp.where((scale > 0) & (value > -1e20), 1 / scale, 0)
    z = jnp.where(precision > 0, gap * precision, 0)
    return value, -z * precision * tangents[0] + (z * z - 1) * precision * tangents[1]


class Uniform(FromNoise):
    """The uniform distribution between two bounds."""

    low: Any = 0.0
    high: Any = 1.0

    @property
    def support(self) -> tuple[jax.Array, jax.Array]:
        """The bounds of a draw."""
        return self.low, self.high

    def _width(self) -> tuple[jax.Array, jax.Array]:
        """The width times a factor that keeps it finite, and the factor."""
        unit = shrinking(self.high - self.low)
        return self.high * unit - self.low * unit, unit

    def from_noise(self, noise: jax.Array) -> jax.Array:
        width, unit = self._width()
        return jnp.where(is_positive(width), (self.low * unit + width * noise) / unit, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        width, unit = self._width()
        inside = (x >= self.low) & (x <= self.high)
        return guard(jnp.log(unit) - jnp.log(width), x, inside, is_positive(width))


class Exponential(FromNoise):
    """The exponential distribution, with mean 1 / `rate`."""

    rate: Any = 1.0

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return jnp.where(is_positive(self.rate), -jnp.log(noise) / self.rate, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        return guard(jnp.log(self.rate) - self.rate * x, x, x >= 0, is_positive(self.rate))


class Cauchy(FromNoise):
    """The Cauchy distribution."""

    loc: Any = 0.0
    scale: Any = 1.0

    def from_noise(self, noise: jax.Array) -> jax.Array:
        standard = -1 / jnp.tan(math.pi * jnp.where(noise < 0.5, noise, noise - 1))
        return jnp.where(is_positive(self.scale), self.loc + self.scale * standard, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        unit = shrinking(jnp.maximum(jnp.abs(x - self.loc), self.scale))
        log_radius = jnp.log(jnp.hypot(x * unit - self.loc * unit, self.scale * unit))
        value = jnp.log(self.scale) - 2 * (log_radius - jnp.log(unit)) - math.log(math.pi)
        return guard(value, x, True, is_positive(self.scale))

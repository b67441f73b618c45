"""Student's t distribution."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, Shape, fork, normal
from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, Builtin, guard, is_positive, shrinking
from jaxsamp.distributions.gamma import standard_gamma
from jaxsamp.distributions.saddle import stirling_remainder


class StudentT(Builtin):
    """Student's t. Its variance is `scale**2 * df / (df - 2)`, if `df` is above 2.

    A draw is a normal over the root of a gamma (Marsaglia and Tsang, 2000).
    """

    df: Any
    loc: Any = 0.0
    scale: Any = 1.0

    def _valid(self) -> jax.Array:
        return is_positive(self.df, self.scale) & jnp.isfinite(self.loc)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        mixing_key, key = fork(key, 2)
        mixing, log_factor = standard_gamma(mixing_key, shape, self.df / 2)
        stretch = jnp.sqrt(self.df / 2 / mixing) * jnp.exp(-log_factor / 2)
        draws = self.loc + self.scale * stretch * normal(key, shape, self.dtype)
        return jnp.where(self._valid(), draws, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        df, limits = self.df, jnp.finfo(self.dtype)
        half = jnp.maximum(df / 2, limits.tiny)
        lost = jnp.log(jnp.where(df < 2 * limits.tiny, df / half / 2, 1)) / 2  # by underflow
        # The ratio of two gamma functions, with no large terms that cancel.
        height = stirling_remainder(half + 0.5) - stirling_remainder(half) + lost
        capped = jnp.minimum(df, 1e20)  # whose reciprocal is in range
        height += (capped * jnp.log1p(1 / capped) - 1) / 2 - LOG_ROOT_TWO_PI - jnp.log(self.scale)

        unit = shrinking(jnp.maximum(jnp.abs(x - self.loc), self.scale))
        gap, scale = jnp.abs(x * unit - self.loc * unit), self.scale * unit
        is_far = gap > 1e9 * jnp.sqrt(df) * scale  # where the square might overflow
        ratio = jnp.where(is_far, 0, gap) / jnp.where(is_far, 1, scale)
        near = jnp.log1p(jnp.square(ratio / jnp.sqrt(df)))
        log_gap = jnp.log(jnp.where(is_far, gap, 1)) - jnp.log(unit)
        fall = jnp.where(is_far, 2 * (log_gap - jnp.log(self.scale)) - jnp.log(df), near)
        return guard(height - (df + 1) / 2 * fall, x, True, self._valid())

"""The log-normal distribution."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax import random
from jaxsamp.distributions.base import FromNoise, guard, is_positive
from jaxsamp.distributions.continuous import Normal


class LogNormal(FromNoise):
    """The exponential of `Normal(loc, scale)`. Its median is `exp(loc)`."""

    loc: Any = 0.0
    scale: Any = 1.0

    noise = staticmethod(random.normal)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        draws = jnp.maximum(jnp.exp(self.loc + self.scale * noise), jnp.finfo(self.dtype).tiny)
        return jnp.where(self._valid(), draws, jnp.nan)

    def _valid(self) -> jax.Array:
        return is_positive(self.scale) & ~jnp.isnan(self.loc)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        inside = is_positive(x)
        log_x = jnp.log(jnp.where(inside, x, 1))
        value = Normal(self.loc, self.scale)._log_prob(log_x) - log_x
        return guard(value, x, inside, self._valid())

"""The Bernoulli distribution."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.taint import marked
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.struct import static
from jaxsamp.distributions.base import FromNoise, guard


class Bernoulli(FromNoise):
    """The integer 1 or 0, given the chance of a 1 as `probs`, or its log odds as `logits`."""

    _given: jax.Array
    _is_log: bool = static()

    has_rsample = False

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise TypeError("Bernoulli needs one of probs and logits.")
        self._set(_given=as_floats(logits if probs is None else probs)[0], _is_log=probs is None)

    @property
    def probs(self) -> jax.Array:
        """The chance of a 1."""
        return jax.nn.sigmoid(self._given) if self._is_log else self._given

    @property
    def logits(self) -> jax.Array:
        """The log odds of a 1."""
        return self._given if self._is_log else jax.scipy.special.logit(self._given)

    def _valid(self) -> jax.Array:
        is_number = ~jnp.isnan(self._given)
        return is_number if self._is_log else is_number & (self._given >= 0) & (self._given <= 1)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return marked(self._valid(), (noise < self.probs).astype(int))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        given, is_one = self._given, x == 1
        inside = is_one | (x == 0)
        if self._is_log:
            value = jax.nn.log_sigmoid(jnp.where(is_one, given, -given))
        else:
            inside &= jnp.where(is_one, given > 0, given < 1)
            value = jnp.log(jnp.where(inside & is_one, given, 1))
            value += jnp.log1p(-jnp.where(inside & ~is_one, given, 0))
        return guard(value, x, inside, self._valid())

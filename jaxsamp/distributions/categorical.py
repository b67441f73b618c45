"""The categorical distribution."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Shape
from jaxsamp._jax.taint import marked
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.struct import static
from jaxsamp.distributions.base import FromNoise, guard, is_positive

# Up to this many values, unrolled comparisons beat a search.
_FEW = 16


class Categorical(FromNoise):
    """One of 0, ..., K - 1, given `probs` or `logits` along the last axis, normalised or not."""

    _given: jax.Array
    _is_log: bool = static()

    has_rsample = False

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise TypeError("Categorical needs one of probs and logits.")
        (given,) = as_floats(logits if probs is None else probs)
        if given.shape[-1:] in ((), (0,)):
            raise ValueError(f"Categorical needs an axis of values, and got shape {given.shape}.")
        self._set(_given=given, _is_log=probs is None)

    @property
    def shape(self) -> Shape:
        return self._given.shape[:-1]

    @property
    def probs(self) -> jax.Array:
        """The probabilities, which add up to one."""
        weights = self._weights(self._given, self._given.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    @property
    def logits(self) -> jax.Array:
        """The logs of the probabilities."""
        if self._is_log:
            return jax.nn.log_softmax(self._given)
        probs = self.probs
        return jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1, probs)))

    def _weights(self, given: jax.Array, largest: jax.Array) -> jax.Array:
        """Multiples of the probabilities that have a finite sum."""
        if self._is_log:
            return jnp.exp(given - lax.stop_gradient(largest))
        return jnp.where(given < 0, jnp.nan, given) * jnp.where(largest > 2.0**64, 2.0**-64, 1)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        # Both running sums are flat across a zero, and the level is below the total.
        given = lax.stop_gradient(self._given)
        if given.shape[-1] <= _FEW:
            columns = jnp.unstack(given, axis=-1)
            largest = functools.reduce(jnp.maximum, columns)
            *sums, total = itertools.accumulate(self._weights(x, largest) for x in columns)
            level = noise * total
            index = sum((part <= level for part in sums), jnp.zeros(level.shape, int))
        else:
            probs = lax.stop_gradient(self.probs)
            table = lax.cummax(jnp.where(probs > 0, probs.cumsum(-1), 0), probs.ndim - 1)
            total = table[..., -1]
            search = jnp.vectorize(
                lambda a, v: jnp.searchsorted(a, v, "right"), signature="(k),()->()"
            )
            index = search(table, noise * total).astype(int)
        return marked(is_positive(total), index)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        logits = self.logits
        index = jnp.clip(x, 0, logits.shape[-1] - 1).astype(int)
        chosen = jnp.vectorize(lambda logits, i: logits[i], signature="(k),()->()")(logits, index)
        return guard(chosen, x, index == x, ~jnp.isnan(logits[..., 0]))

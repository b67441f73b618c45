"""The categorical distribution."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Shape
from jaxsamp._jax.taint import marked
from jaxsamp.core.arrays import as_floats
from jaxsamp.distributions.base import FromNoise, guard, is_positive

# Up to this many values, unrolled comparisons beat a search.
_FEW = 16


class Categorical(FromNoise):
    """One of 0, ..., K - 1, given `probs` or `logits` along the last axis, normalised or not."""

    probs: jax.Array
    logits: jax.Array

    has_rsample = False

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        if (probs is None) == (logits is None):
            raise TypeError("Categorical needs one of probs and logits.")
        (given,) = as_floats(logits if probs is None else probs)
        if given.shape[-1:] in ((), (0,)):
            raise ValueError(f"Categorical needs an axis of values, and got shape {given.shape}.")
        if probs is None:
            logits = jax.nn.log_softmax(given)
            self._set(probs=jnp.exp(logits), logits=logits)
        else:
            probs = jnp.where(given < 0, jnp.nan, given)
            probs *= jnp.where(probs.max(-1, keepdims=True) > 2.0**64, 2.0**-64, 1)  # a finite sum
            probs /= probs.sum(-1, keepdims=True)
            logs = jnp.log(jnp.where(probs == 0, 1, probs))
            self._set(probs=probs, logits=jnp.where(probs == 0, -jnp.inf, logs))

    @property
    def shape(self) -> Shape:
        return self.probs.shape[:-1]

    def from_noise(self, noise: jax.Array) -> jax.Array:
        # Both running sums are flat across a zero, and the level is below the total.
        probs = lax.stop_gradient(self.probs)
        if probs.shape[-1] <= _FEW:
            *sums, total = itertools.accumulate(jnp.unstack(probs, axis=-1))
            level = noise * total
            index = sum((part <= level for part in sums), jnp.zeros(level.shape, int))
        else:
            table = lax.cummax(jnp.where(probs > 0, probs.cumsum(-1), 0), probs.ndim - 1)
            total = table[..., -1]
            search = jnp.vectorize(
                lambda a, v: jnp.searchsorted(a, v, "right"), signature="(k),()->()"
            )
            index = search(table, noise * total).astype(int)
        return marked(is_positive(total), index)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        index = jnp.clip(x, 0, self.probs.shape[-1] - 1).astype(int)
        chosen = jnp.vectorize(lambda logits, i: logits[i], signature="(k),()->()")(
            self.logits, index
        )
        return guard(chosen, x, index == x, ~jnp.isnan(self.logits[..., 0]))

"""Independence proposals for a chain, from a Student's t that warm-up fits to all the chains.

A random walk needs about three steps for each variable to give one effective draw. Where a t fits
the posterior, a leap needs two or three in all (Pitt, Silva, Giordani and Kohn, 2012).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, normal
from jaxsamp.core.matrices import apply, product
from jaxsamp.mcmc.batch import pool

# Some steps stay local, for the tails that the t misses.
_MOST_SHARE = 0.85
# The first guess counts as this many steps of warm-up, and as many again for each variable.
_PATIENCE = 10


class Leaps(NamedTuple):
    """The t, and how often a leap to a draw from it has been accepted."""

    centre: jax.Array
    root: jax.Array
    """A square root of the scale matrix."""
    whitener: jax.Array
    rate: jax.Array

    @classmethod
    def around(cls, centre: jax.Array, root: jax.Array) -> "Leaps":
        return cls(centre, root, jnp.linalg.inv(root), jnp.zeros((), root.dtype))

    @property
    def freedom(self) -> int:
        return len(self.centre) + 2

    @property
    def share(self) -> jax.Array:
        """How many of the steps should be leaps: most, if they go further than a random walk."""
        odds = jnp.square(3 * len(self.centre) * self.rate)
        return jnp.minimum(odds / (1 + odds), _MOST_SHARE)

    def propose(self, key: Key, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A draw, and the log of its density over that of `free`."""
        # A chain sticks where the posterior is wider than the t, so the t is widened.
        size, width = len(free), 1 + 0.7 / math.sqrt(len(free))
        noise = normal(key, (size + self.freedom,), free.dtype)
        whitened = noise[:size] / jnp.sqrt(jnp.square(noise[size:]).mean())
        draw = self.centre + width * apply(self.root, whitened)
        ratio = self._spread(free, width) / self._spread(draw, width)
        return draw, (self.freedom + size) / 2 * jnp.log(ratio)

    def learn(self, free: jax.Array, healthy: jax.Array, elapsed: Any) -> "Leaps":
        """A step of online EM toward where the chains stand, under `each_chain`."""
        size = len(free)
        gain = 2 / (_PATIENCE * (1 + size) + elapsed).astype(free.dtype)
        whitened = apply(self.whitener, free - self.centre)
        pull = (self.freedom + size) / self._spread(free)
        identity = jnp.eye(size, dtype=free.dtype)
        excess = pool(pull * jnp.outer(whitened, whitened) - identity, healthy, 0)
        centre = self.centre + gain * pool(pull * (free - self.centre), healthy, 0)
        root = product(self.root, identity + gain / 2 * excess)
        return self.around(centre, root)._replace(rate=self.rate)

    def scored(self, chance: jax.Array, counts: jax.Array) -> "Leaps":
        """With the chance that each chain's leap had, if it `counts`."""
        return self._replace(rate=self.rate + (pool(chance, counts, self.rate) - self.rate) / 30)

    def _spread(self, free: jax.Array, width: float = 1) -> jax.Array:
        return self.freedom + jnp.square(apply(self.whitener, free - self.centre) / width).sum()


def first_root(factor: jax.Array) -> jax.Array:
    """The posterior's scale, by the tuned steps of a random walk."""
    return factor * math.sqrt(len(factor)) / 2.38

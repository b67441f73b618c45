"""The error of the evidence, from the families of a waste-free sampler's chains.

To first order, the error is a sum of one term for each family: the weight that it gained, over all
the stages (Chan and Lai, 2013). Families die out, so once they are few, each chain founds a new
one, but only if the chains have forgotten where they started.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp.core.trees import select

# New families are founded when the effective number falls to this share of the chains.
_FEW = 1 / 3


class Ancestry(NamedTuple):
    """The family of each chain, and what the families have added to the error."""

    families: jax.Array
    terms: jax.Array
    """By the family's label."""
    settled: jax.Array
    """The variance from before the present families were founded."""

    @classmethod
    def of(cls, num_chains: int, settled: jax.Array) -> "Ancestry":
        """Each chain in a family of its own."""
        families = jnp.arange(num_chains, dtype=jnp.int32)
        return cls(families, jnp.zeros(num_chains, settled.dtype), settled)

    @property
    def variance(self) -> jax.Array:
        return self.settled + jnp.square(self.terms).sum()

    @property
    def number(self) -> jax.Array:
        """The effective number of families."""
        size = len(self.families)
        return size**2 / jnp.square(self._by_family(jnp.ones_like(self.terms))).sum()

    def weighed(self, changes: jax.Array) -> "Ancestry":
        """After the normalised weights of the chains' states have changed by so much."""
        gains = self._by_family(changes.reshape(len(self.families), -1).sum(1))
        bessel = jnp.sqrt(self.number / jnp.maximum(self.number - 1, 0.5))
        return self._replace(terms=self.terms + bessel * gains)

    def refounded(self, has_mixed: jax.Array) -> "Ancestry":
        """With new families, if they are needed and the chains allow it."""
        size = len(self.families)
        return select(has_mixed & (self.number < _FEW * size), self.of(size, self.variance), self)

    def _by_family(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.families, len(self.families))

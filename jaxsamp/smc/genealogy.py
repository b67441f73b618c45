"""Monte Carlo errors from one run, read off the ancestry of the particles.

Ancestors are kept in order, so relatives lie side by side, and blocks of neighbours are nearly
independent. As with batch means, the blocks' disagreement then estimates the error. The idea of
following ancestry for a limited time is that of Olsson and Douc (2019).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp.core.trees import select
from jaxsamp.smc.selection import Selection
from jaxsamp.weights.logspace import Weights

_BLOCKS = 32
# A window closes when the blocks' shares have drifted this far. At 1, one block has everything.
_CLOSING, _SATURATED = 0.22, 0.97
# Families go back from one to two times this much information, a resampling at half the ESS
# being log 2.
_FAMILY_AGE = 3.0


def _edges(size: int) -> np.ndarray:
    """The edges of 32 to 63 blocks, or of single particles. The last block takes the remainder."""
    width = max(size // _BLOCKS, 1)
    return np.r_[np.arange(size // width) * width, size].astype(np.int32)


def _block_sums(terms: jax.Array) -> jax.Array:
    """Sums along the last axis."""
    edges = _edges(terms.shape[-1])
    count, width = len(edges) - 1, edges[1]
    sums = terms[..., : count * width].reshape(*terms.shape[:-1], count, width).sum(-1)
    return sums + (np.arange(count) == count - 1) * terms[..., count * width :].sum(-1)[..., None]


def error_of_mean(weights: Weights, deviations: jax.Array) -> jax.Array:
    """The standard error of a weighted mean, from each particle's deviation from it."""
    sums = _block_sums(jnp.moveaxis(deviations, 0, -1) * weights.relative)
    count, squares = sums.shape[-1], jnp.square(sums).sum(-1)
    # A family that outgrows a block, as for a part that changes slowly, makes neighbours agree.
    together = (sums[..., 1:] * sums[..., :-1]).sum(-1) / jnp.where(squares > 0, squares, 1)
    together = jnp.clip(together + 1 / count, 0, 0.9)
    freedom = (1 - 1 / count) * (1 - 1 / weights.ess)
    variance = squares * (1 + together) / (1 - together) / freedom
    return jnp.where(weights.ess < 2, jnp.inf, jnp.sqrt(variance) / weights.total)


class Windows(NamedTuple):
    """The variance of the log normaliser, from how the weight drifts between lines of descent.

    Each of two windows follows the descendants of the blocks that it began with. Once the younger
    has drifted far, what the older has seen beyond that is final, and a new one takes its turn.
    """

    edges: jax.Array
    """Where each block's descendants now begin, in the older window and in the younger."""
    first_shares: jax.Array
    closed: jax.Array
    """The variance from before the older window."""
    running: jax.Array
    """The variance up to the latest resampling."""
    is_saturated: jax.Array

    @classmethod
    def open(cls, weights: Weights) -> "Windows":
        """Windows that begin now."""
        edges, shares = _edges(len(weights.log_weights)), _block_sums(weights.normalized)
        zero = jnp.zeros((), shares.dtype)
        return cls(jnp.stack([edges] * 2), jnp.stack([shares] * 2), zero, zero, jnp.array(False))

    def advance(self, selection: Selection) -> "Windows":
        """The windows after a selection whose ancestors are in order."""
        size = len(selection.ancestors)
        edges = jnp.where(self.edges > 0, take(selection.ends, jnp.maximum(self.edges - 1, 0)), 0)
        drifts = _drift(jnp.diff(edges).astype(self.closed.dtype) / size, self.first_shares)
        older, younger = _as_variance(drifts)
        closes, fresh = selection.is_resampled & (drifts[1] > _CLOSING), _edges(size)

        def turn(pair: jax.Array, new: np.ndarray) -> jax.Array:
            return jnp.where(closes, jnp.where(np.c_[[True, False]], pair[1], new), pair)

        return Windows(
            turn(edges, fresh),
            turn(self.first_shares, (np.diff(fresh) / size).astype(drifts.dtype)),
            self.closed + jnp.where(closes, older - younger, 0),
            jnp.where(selection.is_resampled, self.closed + older, self.running),
            self.is_saturated | (selection.is_resampled & (drifts[0] > _SATURATED)),
        )

    def variance(self, weights: Weights) -> jax.Array:
        """The variance since the windows opened, or inf if it is too large to tell."""
        totals = jnp.pad(jnp.cumsum(weights.normalized), (1, 0))
        drift = _drift(jnp.diff(take(totals, self.edges[0])), self.first_shares[0])
        is_unknown = self.is_saturated | (drift > _SATURATED) | (len(totals) == 2)
        return jnp.where(is_unknown, jnp.inf, jnp.maximum(self.closed + _as_variance(drift), 0))


def _drift(shares: jax.Array, first: jax.Array) -> jax.Array:
    room = jnp.maximum(1 - jnp.square(first).sum(-1), 1e-6)
    return jnp.square(shares - first).sum(-1) / room


def _as_variance(drift: jax.Array) -> jax.Array:
    # What is left of the blocks' diversity decays exponentially as the variance grows.
    return -jnp.log1p(-jnp.minimum(drift, 0.9))


class Lineage(NamedTuple):
    """Each particle's ancestor a few resamplings ago, which names its family."""

    parents: jax.Array
    """Its ancestor at the latest milestone."""
    elders: Any
    """The ancestor, at the milestone before, of each particle at the latest."""
    age: jax.Array
    """The information that resampling has used up since."""

    @classmethod
    def open(cls, weights: Weights) -> "Lineage":
        """A family for each particle."""
        same = jnp.arange(len(weights.log_weights), dtype=jnp.int32)
        return cls(same, same, jnp.zeros_like(weights.peak))

    def advance(self, selection: Selection, information: jax.Array) -> "Lineage":
        """The lineage after a selection that used up so much information."""
        parents, age = take(self.parents, selection.ancestors), self.age + information
        fresh = Lineage(jnp.arange(len(parents), dtype=jnp.int32), parents, jnp.zeros_like(age))
        return select(age > _FAMILY_AGE, fresh, Lineage(parents, self.elders, age))

    @property
    def families(self) -> jax.Array:
        return take(self.elders, self.parents)

    def packed(self) -> "Lineage":
        """What `families` leaves out, in a byte for each particle: where a new parent begins."""
        return self._replace(parents=self.parents != jnp.roll(self.parents, 1), elders=None)

    def unpacked(self, families: jax.Array) -> "Lineage":
        """The inverse of `packed`, with each parent named by its first child."""
        firsts = jnp.where(self.parents, jnp.arange(len(families), dtype=jnp.int32), 0)
        return self._replace(parents=lax.cummax(firsts), elders=families)

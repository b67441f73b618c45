"""Running sums, gathers and compaction, in the forms that XLA runs fastest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp.core.arrays import PyTree

_BLOCK = 32
# The largest term of a running sum. A block of them adds up exactly in float32.
MAX_TERM = 2**24 // _BLOCK


def running_sum(terms: jax.Array) -> jax.Array:
    """The exact int32 running sum of a float32 vector of whole numbers.

    No 32 terms in a row may add up to more than 2**24.
    """
    return lax.platform_dependent(
        terms, cpu=_sum_by_blocks, default=lambda terms: jnp.cumsum(terms.astype(jnp.int32))
    )


def _sum_by_blocks(terms: jax.Array) -> jax.Array:
    # XLA's CPU cumsum is not vectorised; a product with a triangular matrix is.
    size = terms.shape[0]
    blocks = jnp.pad(terms, (0, -size % _BLOCK)).reshape(-1, _BLOCK)
    triangle = np.triu(np.ones((_BLOCK, _BLOCK), np.float32))
    within = jnp.matmul(blocks, triangle, precision="highest").astype(jnp.int32)
    totals = within[:, -1]
    return (within + (jnp.cumsum(totals) - totals)[:, None]).reshape(-1)[:size]


def owners(ends: jax.Array, num_slots: int) -> jax.Array:
    """For each slot, the item that holds it, where item i holds those from ends[i-1] to ends[i].

    This is `searchsorted(ends, arange(num_slots), "right")` in linear time.
    """
    if ends.shape[0] > 2**24:  # float32 could not count the marks
        return jnp.searchsorted(ends, jnp.arange(num_slots), side="right").astype(jnp.int32)
    marks = jnp.zeros(num_slots + 1, jnp.float32)
    marks = marks.at[ends].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
    return running_sum(marks[:-1])


def true_indices(flags: jax.Array, size: int) -> jax.Array:
    """The indices of the first `size` true flags, padded with the number of flags."""
    return owners(jnp.minimum(running_sum(flags.astype(jnp.float32)), size), size)


def take(tree: PyTree, indices: jax.Array) -> PyTree:
    """Rows of every leaf, at indices that are known to be in bounds."""

    def rows(leaf: jax.Array) -> jax.Array:
        return leaf.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(lambda leaf: rows(jnp.asarray(leaf)), tree)

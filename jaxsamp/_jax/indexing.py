"""Gathers, scatters and compaction."""

import jax
import jax.numpy as jnp

from jaxsamp._device.prefix_sum import MAX_COUNT, prefix_sum, term_type
from jaxsamp.core.trees import PyTree


def owners(ends: jax.Array, num_slots: int) -> jax.Array:
    """For each slot, the item that holds it, where item i holds those from ends[i-1] to ends[i].

    This is `searchsorted(ends, arange(num_slots), "right")` in linear time.
    """
    if ends.shape[0] > MAX_COUNT:  # one slot's tally could be too large a term
        return jnp.searchsorted(ends, jnp.arange(num_slots), side="right").astype(jnp.int32)
    tally = jnp.zeros(num_slots, term_type()).at[ends]
    return prefix_sum(tally.add(1, mode="drop", wrap_negative_indices=False))


def true_indices(flags: jax.Array, size: int) -> jax.Array:
    """The indices of the first `size` true flags, padded with the number of flags."""
    return owners(prefix_sum(flags), size)


def take(tree: PyTree, indices: jax.Array) -> PyTree:
    """Rows of every leaf, at indices that are known to be in bounds."""

    def rows(leaf: jax.Array) -> jax.Array:
        return leaf.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(lambda leaf: rows(jnp.asarray(leaf)), tree)


def put(array: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """The array with rows replaced. An index past the end is ignored."""
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)

"""Gathers, scatters and compaction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.gather import plain_gather
from jaxsamp._device.prefix_sum import MAX_COUNT, prefix_sum, term_type
from jaxsamp.core.trees import PyTree


def owners(ends: jax.Array, num_slots: int, zeros: Any = 0) -> jax.Array:
    """For each slot, the item that holds it, where item i holds those from ends[i-1] to ends[i].

    This is `searchsorted(ends, arange(num_slots), "right")` in linear time.
    Its tally starts from `zeros`.
    """
    return cumulative_counts(ends, num_slots, zeros)


def cumulative_counts(values: jax.Array, size: int, zeros: Any = 0) -> jax.Array:
    """How many of the `values`, none of which is negative, are at most 0, 1, ..., `size` - 1."""
    is_small = len(values) <= MAX_COUNT
    tally = jnp.full(size, zeros, term_type() if is_small else jnp.int32)
    tally = tally.at[values].add(1, mode="drop", wrap_negative_indices=False)
    return prefix_sum(tally)[0] if is_small else jnp.cumsum(tally, dtype=jnp.int32)


def true_indices(flags: jax.Array, size: int) -> jax.Array:
    """The indices of the first `size` true flags, padded with the number of flags."""
    slots = jnp.where(flags, prefix_sum(flags)[0] - 1, size)
    return put(
        jnp.full(size, len(flags), jnp.int32), slots, jnp.arange(len(flags), dtype=jnp.int32)
    )


def take(tree: PyTree, indices: jax.Array) -> PyTree:
    """Rows of every leaf, at indices that are known to be in bounds."""
    return jax.tree.map(lambda leaf: plain_gather(jnp.asarray(leaf), indices), tree)


def put(array: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """The array with rows replaced. An index past the end is ignored."""
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def roll(vector: jax.Array, shift: jax.Array) -> jax.Array:
    """`jnp.roll`, whose gradient is a roll the other way, where JAX's own is a scatter."""
    return lax.custom_linear_solve(
        lambda x: jnp.roll(x, -shift),
        vector,
        solve=lambda _, x: jnp.roll(x, shift),
        transpose_solve=lambda _, x: jnp.roll(x, -shift),
    )

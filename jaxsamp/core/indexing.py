"""Running sums, gathers and compaction, in the forms that XLA runs fastest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp.core.loops import any_in_batch
from jaxsamp.core.trees import PyTree

Then = Callable[[jax.Array, jax.Array], jax.Array]

_BLOCK = 32
_SMALL = 2**22
# A block of terms this large still has a sum that is exact in float32, and quick to convert.
MAX_TERM = _SMALL // _BLOCK


def to_int(whole: jax.Array, limit: int = _SMALL) -> jax.Array:
    """Floats that are whole numbers of size at most `limit`, as integers."""
    if limit > _SMALL or whole.dtype != jnp.float32:
        return whole.astype(jnp.int32)
    # XLA's conversion saturates, which stops a CPU from vectorising it. Adding 1.5 * 2**23 leaves
    # the integer in the low bits.
    shift = np.float32(3 * _SMALL)
    return lax.bitcast_convert_type(whole + shift, jnp.int32) - shift.view(np.int32)


def running_sum(terms: jax.Array, then: Then = lambda sums, total: sums) -> jax.Array:
    """The exact int32 running sum of a float32 vector of whole numbers.

    Args:
        terms: of which no 32 in a row add up to more than 32 * `MAX_TERM`.
        then: an elementwise int32 function of the sums and their total, applied in the same pass.
    """

    def plainly(terms: jax.Array) -> jax.Array:
        sums = jnp.cumsum(terms.astype(jnp.int32))
        return then(sums, sums[-1])

    return lax.platform_dependent(terms, cpu=lambda x: _sum_by_blocks(x, then), default=plainly)


def _sum_by_blocks(terms: jax.Array, then: Then) -> jax.Array:
    # XLA's CPU cumsum is not vectorised; a product with a triangular matrix is.
    size = terms.shape[0]
    blocks = jnp.pad(terms, (0, -size % _BLOCK)).reshape(-1, _BLOCK)
    triangle = np.triu(np.ones((_BLOCK, _BLOCK), np.float32))
    within = jnp.matmul(blocks, triangle, precision="highest")
    totals = to_int(within[:, -1])
    ends = jnp.cumsum(totals)
    # The branch is always taken. It stops XLA fusing this pass with the reshape that follows,
    # which would leave it scalar and three times slower.
    sums = lax.cond(
        any_in_batch(ends[-1] >= 0),
        lambda: then(to_int(within) + (ends - totals)[:, None], ends[-1]),
        lambda: jnp.zeros(blocks.shape, jnp.int32),
    )
    return sums.reshape(-1)[:size]


def owners(ends: jax.Array, num_slots: int) -> jax.Array:
    """For each slot, the item that holds it, where item i holds those from ends[i-1] to ends[i].

    This is `searchsorted(ends, arange(num_slots), "right")` in linear time.
    """
    if ends.shape[0] > _SMALL:  # one slot's tally could be too large a term
        return jnp.searchsorted(ends, jnp.arange(num_slots), side="right").astype(jnp.int32)
    tally = jnp.zeros(num_slots, jnp.float32).at[ends]
    return running_sum(tally.add(1, mode="drop", wrap_negative_indices=False))


def true_indices(flags: jax.Array, size: int) -> jax.Array:
    """The indices of the first `size` true flags, padded with the number of flags."""
    return owners(running_sum(flags.astype(jnp.float32)), size)


def take(tree: PyTree, indices: jax.Array) -> PyTree:
    """Rows of every leaf, at indices that are known to be in bounds."""

    def rows(leaf: jax.Array) -> jax.Array:
        return leaf.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(lambda leaf: rows(jnp.asarray(leaf)), tree)


def put(array: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """The array with rows replaced. An index past the end is ignored."""
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)

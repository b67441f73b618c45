"""Exact prefix sums of whole numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.fusion import materialize

_BLOCK, _WINDOW = 32, 16
MAX_COUNT = 2**22
"""Terms that add up to no more than this have sums that are exact in float32."""
MAX_TERM = MAX_COUNT // _BLOCK
"""A block of terms this large adds up to no more than that."""


def term_type() -> type:
    """The type in which `prefix_sum` takes its terms with no conversion."""
    return np.float32 if tricks.uses("matmul_prefix_sum") else np.int32


def prefix_sum(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The int32 `cumsum` and sum of a vector of whole numbers, within `MAX_TERM` or `MAX_COUNT`."""
    if tricks.uses("windowed_prefix_sum"):
        return _sum_by_windows(terms.astype(jnp.int32))
    if not tricks.uses("matmul_prefix_sum"):
        sums = jnp.cumsum(terms.astype(jnp.int32), dtype=jnp.int32)
    elif len(terms) <= _BLOCK:  # one kernel, where XLA's own takes five
        sums = jnp.where(np.tri(len(terms), dtype=bool).T, terms[:, None], 0).sum(0, jnp.int32)
    else:
        sums = _sum_by_blocks(terms.astype(jnp.float32))
    return sums, sums[-1]


def _sum_by_blocks(terms: jax.Array) -> jax.Array:
    # XLA's CPU cumsum is not vectorised; a product with a triangular matrix is.
    size = terms.shape[0]
    # Any terms may fill the last block. Zeros would make a pad, which leaves their making scalar.
    row = terms[None]
    blocks = jnp.hstack([row, row[:, : -size % _BLOCK]]).reshape(-1, _BLOCK)
    triangle = np.triu(np.ones((_BLOCK, _BLOCK), np.float32))
    within = jnp.matmul(blocks, triangle, precision="highest")
    totals = within[:, -1].astype(jnp.int32)
    before = jnp.broadcast_to((jnp.cumsum(totals, dtype=jnp.int32) - totals)[:, None], blocks.shape)
    # Fused with the reshape, the broadcast would leave the next pass scalar and three times slower.
    return jnp.add(*materialize(within.astype(jnp.int32), before)).reshape(-1)[:size]


def _sum_by_windows(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Only the blocks' totals are stored. The kernel that reads a sum adds up the rest of it.
    blocks = jnp.pad(terms, (0, -len(terms) % _WINDOW)).reshape(-1, _WINDOW)
    padding = (0, 0), (_WINDOW - 1, 0)
    within = lax.reduce_window(blocks, np.int32(0), lax.add, (1, _WINDOW), (1, 1), padding)
    totals = blocks.sum(1, jnp.int32)
    before = _sum_before(totals)
    return (within + before[:, None]).reshape(-1)[: len(terms)], before[-1] + totals[-1]


def _sum_before(terms: jax.Array) -> jax.Array:
    size = len(terms)
    if size <= 128:
        return jnp.where(jnp.tri(size, k=-1, dtype=bool), terms, 0).sum(1, jnp.int32)
    blocks = jnp.pad(terms, (0, -size % 64)).reshape(-1, 64)
    before = _sum_before(blocks.sum(1, jnp.int32))
    return (jax.vmap(_sum_before)(blocks) + before[:, None]).reshape(-1)[:size]

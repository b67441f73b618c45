"""Gathering the ancestors of a batch of clouds as one long vector."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._device import tricks


def gather(array: jax.Array, indices: jax.Array) -> jax.Array:
    """`array[indices]`, for indices that are known to be in bounds."""
    return (_flat_under_vmap if tricks.uses("flat_gather") else plain_gather)(array, indices)


def plain_gather(array: jax.Array, indices: jax.Array) -> jax.Array:
    """The same, batched as XLA sees fit."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


# Under `vmap`, XLA would pair each index with its run's number, write the pairs out, and keep the
# gather out of the kernel that uses it.
_batchable = jax.custom_batching.custom_vmap(plain_gather)


@_batchable.def_vmap
def _flatten(size: int, batched: Any, array: jax.Array, indices: jax.Array) -> tuple[Any, bool]:
    if not batched[0]:
        return _batchable(array, indices), True
    if array.size >= 2**31:
        return jax.vmap(plain_gather, (0, 0 if batched[1] else None))(array, indices), True
    indices = indices if batched[1] else indices[None]
    starts = jnp.arange(size, dtype=indices.dtype).reshape(-1, *[1] * (indices.ndim - 1))
    rows = array.reshape(size * array.shape[1], *array.shape[2:])
    return _batchable(rows, indices + starts * array.shape[1]), True


@jax.custom_jvp
def _flat_under_vmap(array: jax.Array, indices: jax.Array) -> jax.Array:
    return _batchable(array, indices)


@_flat_under_vmap.defjvp
def _slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(plain_gather, primals, tangents)

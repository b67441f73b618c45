"""Steering XLA's fusion toward long flat vectors, which are all that it vectorises on a CPU."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks
from jaxsamp.core.trees import PyTree, is_float

_PIECE = 2**15


def flattened(fn: Callable[..., PyTree], *, batch_last: bool = False) -> Callable[..., PyTree]:
    """Apply an elementwise function of vectors to arrays that broadcast. It has no derivative.

    Under `vmap` the function still sees flat vectors: those of the whole batch. With `batch_last`,
    a batch that is the longer axis goes last, which is where broadcasts are vectorised.
    """

    @jax.custom_batching.custom_vmap
    def whole(*arrays: jax.Array) -> PyTree:
        # Each kernel that fused with the broadcasts behind these would be left scalar.
        results = fn(*(array.ravel() for array in materialize(*arrays)))
        return jax.tree.map(lambda x: x.reshape(arrays[0].shape), results)

    @whole.def_vmap
    def rule(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[PyTree, PyTree]:
        wide = jnp.broadcast_arrays(*arrays)
        is_longer = size > math.prod(wide[0].shape[1:])
        axis = -1 if batch_last and is_longer and tricks.uses("batch_last") else 0
        results = whole(*(jnp.moveaxis(x, 0, axis) for x in wide))
        results = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), results)
        return results, jax.tree.map(lambda _: True, results)

    return lambda *arrays: whole(*jnp.broadcast_arrays(*lax.stop_gradient(arrays)))


def materialize(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Two or more arrays of one shape, unchanged, but made by one kernel and only once.

    On a CPU, XLA repeats cheap arithmetic for each result, and in each kernel that reads one. Only
    a reduction has several results, so this takes the larger of each element and itself.
    """
    if not tricks.uses("materialize"):
        return arrays
    twice = [lax.broadcast(x, (2,)) for x in arrays]
    least = [np.array(-np.inf if is_float(x) else np.iinfo(x.dtype).min, x.dtype) for x in arrays]
    return tuple(lax.reduce(twice, least, _larger, [0]))


def _larger(these: list[jax.Array], those: list[jax.Array]) -> list[jax.Array]:
    return list(map(lax.max, these, those))


def cache_blocked(fn: Callable[..., jax.Array], *vectors: jax.Array) -> jax.Array:
    """An elementwise `fn(*vectors)` that makes many passes, in pieces that fit a CPU's cache."""
    size = len(vectors[0])
    count = size // _PIECE
    if count < 2 or not tricks.uses("cache_blocking"):
        return fn(*vectors)
    pieces = [jnp.pad(x, (0, -size % count), "edge").reshape(count, -1) for x in vectors]
    return lax.map(lambda piece: fn(*piece), pieces).reshape(-1)[:size]
